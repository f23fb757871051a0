"""The programs that are copied beside a written workflow, and start its jobs. They need no dagman."""
