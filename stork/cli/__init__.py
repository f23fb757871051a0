"""The `stork` command."""
