"""The operating system and the hardware, as the worker sees them."""
