"""The one error that users are meant to see."""


class InputError(Exception):
    """A mistake in the user's files or settings.

    The message gives the file, the place, the cause and the fix. The command line prints it and exits
    with status 2.
    """
