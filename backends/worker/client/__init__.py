"""The client of a pool, which runs on the pool's own host."""
