"""The manager: it journals what the engine decides, carries it out, and reports back."""
