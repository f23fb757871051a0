"""The dialect of Slurm: the commands that `dialect` builds, and what their `replies` and `refusals` mean."""
