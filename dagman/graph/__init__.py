"""The compact graph, its checks, and its way to and from networkx."""
