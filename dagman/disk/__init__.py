"""Temporary files and the disk limit: who reads each file, which node may start, and what may be deleted."""
