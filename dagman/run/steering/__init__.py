"""Commands to a run: the inbox that carries them, and what each comes to."""
