"""The life of one task on its host."""
