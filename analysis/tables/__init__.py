"""Read and write tables as files: CSV, workbooks, Parquet and Markdown."""
