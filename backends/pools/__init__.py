"""Running launches on a changing set of pools, whatever the way to each, and staging their files."""
