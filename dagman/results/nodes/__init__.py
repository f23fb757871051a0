"""Looking at a node: what it does, and which files it reads and makes."""
