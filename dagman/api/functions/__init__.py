"""Python functions as jobs: freezing a call, and telling what it depends on."""
