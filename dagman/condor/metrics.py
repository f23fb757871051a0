"""DAGFILE.metrics: the totals of a run, under DAGMan's keys."""

import json
from collections import Counter

from dagman.engine.facts import DagClosed
from dagman.engine.state.dag import DagState
from dagman.engine.state.nodes import DONE, FAILED
from dagman.graph.spec import Kind


def metrics_text(dag: DagState, closed: DagClosed) -> str:
    states = dag.nodes.states
    inner = Counter(states[node] for node, spec in enumerate(dag.specs) if spec.kind is Kind.SUBDAG)
    services = Counter(states[node] for node in dag.services)
    plain = Counter(dict(enumerate(dag.nodes.counts))) - inner - services
    # DAGMan counts a job for each NOOP node and sub-DAG that has had its turn.
    names, done_before = dag.graph.names, set(dag.opened.done)
    jobless = Counter(
        states[node]
        for node, spec in enumerate(dag.specs)
        if (spec.noop or spec.kind is Kind.SUBDAG) and not spec.done and names[node] not in done_before
    )
    metrics: dict[str, object] = {
        "client": "dagman",
        "type": "metrics",
        "metrics_version": 2,
        "start_time": round(dag.opened.time, 3),
        "end_time": round(closed.time, 3),
        "duration": round(closed.time - dag.opened.time, 3),
        "exitcode": closed.code,
        "dagman_id": str(dag.id),
        "parent_dagman_id": str(dag.opened.parent or ""),
        "rescue_dag_number": dag.opened.rescue_read,
        "has_final_node": dag.final is not None,
    }
    for key, counts in (("nodes", plain), ("dag_nodes", inner), ("service_nodes", services)):
        metrics |= {key: counts.total(), f"{key}_failed": counts[FAILED], f"{key}_succeeded": counts[DONE]}
    metrics |= {
        "provisioner_nodes": int(dag.provisioner is not None),
        "total_nodes": dag.nodes.size,
        "total_nodes_run": dag.nodes.counts[DONE] + dag.nodes.counts[FAILED],
        "jobs_submitted": dag.jobs_submitted + jobless[DONE] + inner[FAILED],
        "jobs_succeeded": dag.jobs_submitted - dag.jobs_failed + jobless[DONE],
        "jobs_failed": dag.jobs_failed + inner[FAILED],
        "DagStatus": dag.status_code,
    }
    return json.dumps(metrics, indent=4, separators=(",", ":")) + "\n"
