"""Everything that is read from a run: status, explanations, reports."""
