"""What runs in the process of a queue's user: making requests, posting them, and previews."""
