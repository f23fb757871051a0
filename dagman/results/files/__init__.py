"""Looking at files, here and on servers."""
