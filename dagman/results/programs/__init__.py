"""Finding the files that a command runs: its words, and the modules that a Python script imports."""
