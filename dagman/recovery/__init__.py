"""Taking up an earlier run: its state by a replay, its flags, and what a power cut has undone."""
