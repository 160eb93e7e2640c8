class UsageError(Exception):
    """Bad input. The message names the flag or file; the program prints it and exits with 2."""
