"""Test whether differences between runs are significant, using only arrays and data frames as input."""
