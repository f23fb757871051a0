"""DATA nodes, as requests to a Stork queue."""
