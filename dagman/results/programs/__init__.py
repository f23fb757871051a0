"""Finding the files that a command runs: its words, what its scripts call, and the modules that they import."""
