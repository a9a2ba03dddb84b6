"""Where a sweep runs: on this machine, or on a cluster that it was submitted to."""
