"""The SSH client, for transfers and for running commands on hosts."""
