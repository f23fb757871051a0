"""What any part may need, and knows nothing of DAGs: errors, units, `dagman.toml`, the frame of a command."""
