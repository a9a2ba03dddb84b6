"""The report: from computed comparisons to sentences, tables, figures and files."""
