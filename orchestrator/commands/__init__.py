"""What each command does. `ordsweep.py` makes most of these functions the public Python interface."""
