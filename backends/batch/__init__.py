"""Running launches as the jobs of a batch system: one core, and a `dialect` for each system.

Each launch is a batch job, or a task of an array, whose script runs the worker. What a job did is told by the records
that the worker leaves in the `spool`. The system is asked only why a job waits, whether it is over, and who ended it.
"""
