"""condor_chirp: the very program that a job which asks for Chirp finds on its own host."""

from dagman._backends.worker.chirp.client import main

__all__ = ["main"]
