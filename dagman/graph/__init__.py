"""The compact graph, questions about its shape, and pictures of it."""
