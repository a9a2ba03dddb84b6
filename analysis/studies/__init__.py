"""`Study`, which is all that a report takes, and the ways to get one."""
