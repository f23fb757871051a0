"""A workflow as DAG and submit files."""
