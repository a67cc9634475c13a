"""Errors that the command line shows as one line."""


class InputError(ValueError):
    """A file or an option that the user gave cannot be used. The message names the cause, in one line."""
