"""Reading what the first release stored about a Python workflow, so that its finished nodes stay done."""
