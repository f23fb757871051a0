"""A notebook's kernel for a test."""

import tempfile
from contextlib import contextmanager

import pytest


@contextmanager
def kernel_manager(kind="KernelManager"):
    """Its sockets are files. Jupyter chooses ports before its kernel binds them, and another test may be quicker."""
    manager = getattr(pytest.importorskip("jupyter_client.manager"), kind)
    with tempfile.TemporaryDirectory(prefix="kernel-") as folder:  # a socket's path must be short
        kernel = manager(kernel_name="python3", transport="ipc", ip=f"{folder}/socket")
        try:
            yield kernel
        finally:
            if kernel.has_kernel:
                kernel.shutdown_kernel(now=True)
