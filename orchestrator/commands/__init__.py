"""What each command does. These functions are also the public Python interface."""
