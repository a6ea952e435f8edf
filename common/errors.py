"""The exception for invalid user input."""


class InputError(ValueError):
    """Invalid input that the caller can correct. The command line prints it as one line, without a traceback."""
