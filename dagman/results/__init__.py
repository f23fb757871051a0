"""What each node was and made when it succeeded, and whether that is still current."""
