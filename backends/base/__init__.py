"""What the bundled backends share at the manager's end."""
