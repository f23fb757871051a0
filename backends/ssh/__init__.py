"""SSH hosts as pools: logging in, and starting the worker there."""
