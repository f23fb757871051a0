"""A persistent, retrying queue of data transfers."""
