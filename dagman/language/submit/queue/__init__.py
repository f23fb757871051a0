"""The `queue` statement of a submit description: how many jobs, and the variables of each."""
