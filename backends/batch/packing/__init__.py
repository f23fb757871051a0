"""Packing short jobs into allocations: batch jobs that each hold a pool, and are fed through two files."""
