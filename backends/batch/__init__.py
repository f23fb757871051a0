"""Batch systems: one core, and a dialect for each."""
