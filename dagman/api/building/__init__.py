"""The nodes and edges of a workflow, as a script adds them."""
