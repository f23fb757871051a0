"""The journal: writing it, reading it, and the summaries of it that others share."""
