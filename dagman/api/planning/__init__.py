"""Deciding which nodes of a Python workflow have to run."""
