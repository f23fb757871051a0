"""The user's jobs as HTCondor's tools show them: read from the journals of the runs, which never notice."""
