"""Read and write tables as files, and interpret their cells."""
