"""Commands that answer to the names of HTCondor's own, for the tools and scripts that call those."""
