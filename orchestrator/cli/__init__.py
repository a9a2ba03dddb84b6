"""The command line: parse the arguments, call one command, and print its result."""
