"""Text to values, with file and line: DAG files, submit files and ClassAds."""
