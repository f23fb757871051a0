"""From the files that a run names to checked DAGs and jobs, with their settings, environment and backends."""
