"""Load the methods, backbones and metrics that users write, and try them out before training."""
