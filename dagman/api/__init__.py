"""Workflows from Python. They become ordinary DAG files, which the one engine runs.

- Building: `workflow` is the front, and `builder` holds `nodes`, with their `options` and `transfers`. `loading`
  and `networks` fill it from a DAG file or a graph. `blame` points errors at the user's line.
- Functions: `calls` freezes one with its arguments; `fingerprint` and `modules` tell what it depends on.
- Writing: `wiring` finds the edges that files imply. `writing`, `statements`, `quoting` and `pack` make the files,
  at the `places` that all agree on, and `job` is copied beside them.
- Resuming: the `ledger` has what each node was, with `stamps` of its inputs; `staleness` compares, and `planning`
  tells the engine.
- Running: `running` takes the lock, `launch` calls the engine with the `settings`, and `display` and `run` show it.
"""
