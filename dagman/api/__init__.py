"""Workflows from Python. They become ordinary DAG files, which the one engine runs.

building    workflow, nodes, options, transfers; loading and networks make one from a DAG file or a graph
functions   calls packs a function with its arguments; fingerprint and modules tell what it depends on
writing     wiring finds the edges; writing, statements and quoting make the files; job/ goes with them
running     launch runs it; ledger, stamps and staleness decide what runs again; run and display show it
"""
