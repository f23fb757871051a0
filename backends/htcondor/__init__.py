"""Jobs on an HTCondor pool, through its own command-line tools.

`description` turns launches into text for condor_submit, and `schedd` runs the tools. `log` reads the events that
HTCondor writes into the `folder`. `launches` makes the manager's events of those and of job ads, and `backend`
decides what to do next.
"""

from dagman._backends.htcondor.backend import HTCondorBackend

__all__ = ["HTCondorBackend"]
