"""What commands show of a DAG and its runs: checks, forecasts, status, explanations, reports."""
