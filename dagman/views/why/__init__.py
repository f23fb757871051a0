"""`dag why`: what became of a node, and what to do next."""
