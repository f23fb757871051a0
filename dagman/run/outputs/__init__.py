"""Keeping declared outputs whole and the node's own, the same way whichever backend runs it."""
