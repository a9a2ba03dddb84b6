"""Where a sweep runs: on this machine, or on a cluster on AWS or under Slurm that it was submitted to."""
