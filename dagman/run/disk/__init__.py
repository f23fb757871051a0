"""The manager's part in temporary files and the disk limit."""
