"""How one trial is trained. Torch, but neither Ray nor MLflow."""
