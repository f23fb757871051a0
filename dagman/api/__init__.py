"""Workflows from Python: `Workflow` builds a graph, writes it as ordinary DAG files and runs those.

From the bottom up: `errors`, `nodes` and `quoting`; `job/` and `functions/`; `building/`; `writing/`; `planning/`;
then `managing`, `run` and `running`, with `workflow` on top.
"""
