"""The files that DAGMan writes for other programs to read. They follow the facts, and never hold up a run."""
