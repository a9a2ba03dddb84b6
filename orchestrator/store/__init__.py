"""Saved state: the home folder, the MLflow store, and large files on disk or in S3."""
