"""Placing launches on a changing set of pools, and staging their files."""
