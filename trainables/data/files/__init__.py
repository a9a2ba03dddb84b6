"""Read and write bytes on this machine, in zip archives, on S3 and from URLs."""
