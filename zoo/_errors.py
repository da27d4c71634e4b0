"""The error that the command line shows without a traceback."""


class InputError(ValueError):
    """A file, name or setting from the user is wrong. The message gives the cause and the fix."""
