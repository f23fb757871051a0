"""What a run asks of Stork: DATA nodes as requests to a queue, stamps of remote files, and jobs' own URLs."""
