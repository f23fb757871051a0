"""Lots: space that is reserved at a place, and claimed by the files sent there."""
