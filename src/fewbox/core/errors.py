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
        from importlib.metadata import requires

        # By their own names, which works wherever fewbox came from.
        listed = (each.partition(";") for each in requires("fewbox") or ())
        packages = (f'"{package}"' for package, _, condition in listed if f'"{extra}"' in condition)
        raise InputError(
            f"This needs {error.name}, from fewbox's extra `{extra}`. Run: pip install {' '.join(packages)}"
        ) from error
