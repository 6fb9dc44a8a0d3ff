"""The one exception for wrong input."""


class InputError(ValueError):
    """The user's input or options are wrong. The message names the file, row or option, and the remedy."""
