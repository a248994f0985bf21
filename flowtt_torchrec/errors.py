"""Errors that the command line reports without a traceback."""


class InputError(ValueError):
    """A file, folder or option that the user gave cannot be used; the message names the cause."""
