"""What a sweep keeps in MLflow, and how it is read back."""
