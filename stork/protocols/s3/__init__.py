"""S3 and the stores that imitate it."""
