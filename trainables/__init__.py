"""Read datasets and train single trials. This package uses torch, but neither Ray nor MLflow."""
