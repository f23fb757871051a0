"""What `dag check` tells."""

from collections.abc import Iterator
from typing import Any

from dagman.common.units import plural
from dagman.graph.analysis import shape_of
from dagman.loading.check import NODES_IN_FULL, Checked

_MOST_NODES_NAMED = 3


def check_report(checked: Checked) -> dict[str, Any]:
    problems = [
        {
            "severity": "warning" if problem.warning else "error",
            "file": problem.place.file if problem.place else None,
            "line": (problem.place.line or None) if problem.place else None,
            "column": (problem.place.column or None) if problem.place else None,
            "message": problem.message,
            "hint": problem.hint,
        }
        for problem in checked.problems
    ]
    return {
        "ok": all(problem.warning for problem in checked.problems),
        "problems": problems,
        "shape": shape_of(checked.dag.graph)._asdict() if checked.dag else None,
        "sampled": checked.sampled,
        "rules": [
            {"rule": label, "count": len(nodes), "nodes": nodes[:_MOST_NODES_NAMED]}
            for label, nodes in checked.rules.items()
        ],
    }


def rule_lines(report: dict[str, Any]) -> Iterator[str]:
    tried = " of those tried" if report["sampled"] else ""
    for use in report["rules"]:
        rule, count, first = use["rule"][0].upper() + use["rule"][1:], use["count"], use["nodes"]
        names = ", ".join([*first, *(["..."] if count > len(first) else [])])
        yield (
            f"{rule} for {plural(count, 'node')}{tried}: {names}"
            if count
            else f"{rule} changed no job{tried}."
        )


def check_verdict(report: dict[str, Any]) -> str:
    severities = [problem["severity"] for problem in report["problems"]]
    counts = [plural(count, kind) for kind in ("error", "warning") if (count := severities.count(kind))]
    sentences = [", ".join(counts) or "no errors"]
    if shape := report["shape"]:
        size = f"{plural(shape['nodes'], 'node')} and {plural(shape['edges'], 'edge')}"
        sentences.append(f"{size}, {shape['depth']:,} deep and at most {shape['width']:,} wide")
    if report["sampled"]:
        sentences.append(
            f"Past the first {NODES_IN_FULL:,} nodes, each submit file was tried with one node's VARS"
        )
    return ". ".join(sentences) + "."
