"""The SSH backend: a pool of the worker on each host, and the choice among them here.

settings              `[ssh]` in dagman.toml
backend               the contract, and the order in which things are done
choosing, health      which launch goes to which host
machine               what a host offers, and whether a job fits it
host                  the launches on one host, through every loss of its connection
placements            which host has which launch, for the next manager
link, movers, cargo   talking to a host's pool; moving files where no folder is shared
session, boot         logging in, and the first program that runs there
"""

from backends.ssh.backend import SshBackend

__all__ = ["SshBackend"]
