"""The SSH backend: a pool of the worker on each host, and the choice among them here.

The modules
-----------
    settings               `[ssh]` in dagman.toml
    backend                the contract, and the order in which things are done
    choosing, room         which launch goes to which host
    machine, health        what a host offers, and how its jobs have fared
    host                   the launches on one host, through every loss of its connection
    placements             which host has which launch, for the next manager
    connection, link       talking to a host's pool
    ferry, movers, cargo   moving files where no folder is shared; `worker.depot` is the other end
    session, boot          logging in, and the first program that runs there
"""

from backends.ssh.backend import SshBackend

__all__ = ["SshBackend"]
