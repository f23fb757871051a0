"""Run DAGMan workflows on a laptop, Slurm, SSH hosts or HTCondor."""
