"""The command line: flags in, one API call, text out."""

import errno
import io
import os
import sys
from collections.abc import Callable, Sequence
from importlib.metadata import version
from typing import Any, NamedTuple

import fewbox
from fewbox.cli import text
from fewbox.core import ranks
from fewbox.core.errors import InputError


class Command(NamedTuple):
    function: str  # its name in the Python API, whose signature and docstring give the flags
    summary: str
    show: Callable[[Any], str] = str
    has_json: bool = False  # whether the result has `to_json`


COMMANDS = {
    "demo": Command("demo", "Train on a made-up data set, in two minutes", text.demo),
    "check": Command(
        "check", "Count what a data set holds, and list its problems", text.check, has_json=True
    ),
    "train": Command("train", "Train a detector", text.run),
    "eval": Command("evaluate", "Score a model or a file of detections", text.scores, has_json=True),
    "predict": Command("predict", "Find objects in images and videos"),
    "suggest": Command("suggest", "Pick the images most worth labelling next"),
    "export": Command("export", "Write a model for ONNX or OpenVINO, perhaps in int8", text.export),
    "convert": Command("convert", "Write a data set in another format"),
    "split": Command("split", "Hide most labels, to measure what unlabeled images add", text.split),
    "tree": Command("tree", "Arrange class names in a tree, by WordNet"),
    "anchors": Command("anchors", "Cluster the sizes of a data set's boxes", has_json=True),
    "pretrain": Command("pretrain", "Train a classifier to start a detector from", text.run),
    "import-darknet": Command("import_darknet", "Make a model from darknet's .cfg and .weights"),
}
HELP = """Train an object detector from a few boxes and many images.

  fewbox train --labeled my-data --time 15m --out run
  fewbox predict run new-images --out found.json --draw drawn

Commands:
{commands}

`fewbox COMMAND --help` lists the flags of each."""


def main(arguments: Sequence[str] | None = None) -> int:
    name, *flags = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    if isinstance(sys.stdout, io.TextIOWrapper):  # not every terminal has the letters of every class name
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        output, status = answer(name, flags)
        if ranks.is_writer():
            show(output)
    except InputError as error:
        print(f"fewbox: {error}", file=sys.stderr)
        return 2
    except BrokenPipeError:  # such as `| head`
        return 141
    except OSError as error:
        place = f"{error.filename}: " if error.filename else ""
        fix = "Raise `ulimit -n`." if error.errno == errno.EMFILE else "Put that right, and run it again."
        print(f"fewbox: {place}{error.strerror or error}. {fix}", file=sys.stderr)
        return 2
    except KeyboardInterrupt as stop:
        print(f"fewbox: {str(stop) or 'Stopped.'}", file=sys.stderr)
        return 130
    return status


def show(output: str) -> None:
    try:
        print(output, flush=True)
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python tries again as it exits
        raise OSError(error.errno, error.strerror, "standard output") from error


def answer(name: str, flags: list[str]) -> tuple[str, int]:
    """What to print, and the exit status."""
    if name in ("-h", "--help"):
        commands = (f"  {key:15} {command.summary}" for key, command in COMMANDS.items())
        return HELP.format(commands="\n".join(commands)), 0
    if name == "--version":
        return f"fewbox {version('fewbox')}", 0
    if name not in COMMANDS:
        raise InputError(f"There is no command {name!r}. Choose from: {', '.join(COMMANDS)}.")

    from fewbox.cli.flags import call

    fewbox.keep_freed_memory()  # the process is the command's own
    fewbox.share_cores()
    command = COMMANDS[name]
    result, as_json = call(getattr(fewbox, command.function), name, flags, command.has_json)
    return text.as_json(result) if as_json else command.show(result), int(getattr(result, "failed", False))
