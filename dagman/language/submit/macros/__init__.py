"""The macros of a submit description: their definitions, functions and expansion."""
