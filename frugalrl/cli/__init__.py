"""From a command line to a script's functions."""
