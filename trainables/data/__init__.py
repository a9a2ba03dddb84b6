"""Read a user's images and labels, pack them into one Dataset, and split it. Nothing here imports torch."""
