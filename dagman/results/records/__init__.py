"""A result as the journal keeps it, and the history of all results."""
