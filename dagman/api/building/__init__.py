"""The graph of a workflow: its nodes as a script adds them, and the edges that their files imply."""
