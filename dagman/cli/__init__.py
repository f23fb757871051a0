"""The `dag` command. Parsing and printing only."""
