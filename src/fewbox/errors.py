"""The errors that users are meant to see."""

from collections.abc import Iterator
from contextlib import contextmanager


class InputError(Exception):
    """A mistake in the user's files or settings.

    The message gives the file, the place, the cause and the fix. The command line prints it and exits
    with status 2.
    """


class Interrupted(KeyboardInterrupt):
    """A run was asked to stop, and has saved itself. The message says how to go on."""


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Wraps the import of an optional dependency."""
    try:
        yield
    except ImportError as error:
        fix = f'In the fewbox checkout, run: pip install ".[{extra}]"'
        raise InputError(f"This needs {error.name or extra}, which is not installed. {fix}") from error
