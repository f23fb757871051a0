"""What a run asks of Stork: DATA nodes as requests to a queue, and the stamps of remote files."""
