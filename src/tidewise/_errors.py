class InputError(ValueError):
    """The caller's file or argument is at fault. Commands print the message and exit with status 2."""
