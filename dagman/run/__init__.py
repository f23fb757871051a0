"""The manager: it starts or takes over a run, journals what the engine decides, and carries that out."""
