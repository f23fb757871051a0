"""Whether finished nodes have changed since their records."""
