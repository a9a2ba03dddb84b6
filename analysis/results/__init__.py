"""Load one row for each run, from a sweep in MLflow or from another program's results file."""
