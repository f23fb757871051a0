"""The state of DAGs, nodes and jobs, and how each fact changes it."""
