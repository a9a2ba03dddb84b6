"""Read a table with a row for each prediction, which any program may have written. `reading.py` is the entry."""
