"""Turn a network's raw outputs into predicted classes and metrics."""
