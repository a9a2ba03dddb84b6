"""The part of a network that turns pixels into features, with its input transforms."""
