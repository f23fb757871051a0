{"version": 1, "login": "hpc", "folder": "~/.local/state/dagman/clusters"}
