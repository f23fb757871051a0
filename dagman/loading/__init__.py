"""From the files that a run names to DAGs and jobs, with their settings and environment."""
