"""The commands about a machine, rather than about one run."""
