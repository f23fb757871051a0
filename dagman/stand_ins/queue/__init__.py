"""The run that condor_submit adds its clusters to. It starts on demand, and ends with its last job."""
