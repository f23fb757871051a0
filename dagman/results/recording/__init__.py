"""Writing the records of results while a run goes on."""
