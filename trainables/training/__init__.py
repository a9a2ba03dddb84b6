"""Train one trial: the loop over epochs, checkpoints, and the trained network's files."""
