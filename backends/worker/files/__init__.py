"""A task's files on its host: its scratch folder, and what moves in and out of it."""
