"""The worker as a batch job: one task, on a node of any batch system."""
