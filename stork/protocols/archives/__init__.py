"""Members of zip and tar archives, as sources."""
