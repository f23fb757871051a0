"""What a run is to do about the nodes that have changed."""
