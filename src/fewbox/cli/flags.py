"""Flags, made by tyro from the signatures of the API and the fields of `Settings`."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field, fields, is_dataclass, make_dataclass
from functools import partial, wraps
from pathlib import Path
from typing import Annotated, Any, get_args

import tyro

from fewbox.api import PathLike, Sources
from fewbox.config import Settings
from fewbox.core.terminal import show_logs

registry = tyro.constructors.ConstructorRegistry()
JsonFlag = Annotated[bool, tyro.conf.arg(help="Print the result as JSON.")]


@registry.primitive_rule
def path_rule(info: tyro.constructors.PrimitiveTypeInfo) -> tyro.constructors.PrimitiveConstructorSpec | None:
    if info.type in (Sources, Sources | None):
        return tyro.constructors.PrimitiveConstructorSpec(
            "*", "IMAGES...", list, lambda _: True, lambda paths: list(paths or ())
        )
    if not {str, Path} <= set(get_args(info.type)):  # also where the API takes a predictor
        return None
    return tyro.constructors.PrimitiveConstructorSpec(
        1, "PATH", lambda words: words[0], lambda _: True, lambda path: [str(path)]
    )


@dataclass(frozen=True, kw_only=True)
class OutFlag:
    out: PathLike | None = None
    """The folder to write the run to."""


@dataclass(frozen=True, kw_only=True)
class RunFlags:
    resume: PathLike | None = None
    """A run to go on with. It takes no other flag."""
    preset: str | None = None
    """A published recipe, such as unbiased-teacher-v2-fcos."""
    config: PathLike | None = None
    """A YAML file of settings, such as a run's config.yaml."""
    overwrite: bool = False
    """Replace an earlier run."""


@dataclass(frozen=True, kw_only=True)
class TrainFlags(RunFlags, Settings, OutFlag):  # the flags are listed from the last base to the first
    """Train a detector. Most runs need only --labeled, --out and --time:

    fewbox train --labeled my-data --unlabeled more-images --time 15m --out run

    A setting that is not given is chosen for the data, the machine and the budget, so it may differ from
    the default shown here. The run's config.yaml records each one. --help-all also lists the settings of
    the networks, the optimizer, the views and the methods.
    """


def without_groups(flags: type) -> type:
    """The same flags, for a help that fits on two screens."""
    groups: Any = [
        (each.name, Annotated[each.type, tyro.conf.Suppress], field(default_factory=each.default_factory))
        for each in fields(flags)
        if is_dataclass(each.type)
    ]
    return make_dataclass("Flags", groups, bases=(flags,), namespace={"__doc__": flags.__doc__}, frozen=True)


def call(function: Callable[..., Any], name: str, flags: list[str], has_json: bool) -> tuple[Any, bool]:
    """Call an API function with the flags. Gives its result, and whether --json was among them."""
    show_logs()
    parse = partial(tyro.cli, prog=f"fewbox {name}", registry=registry)
    if name == "train":
        flags = join_repeats(flags, ("--labeled", "--unlabeled"))
        typed = {flag[2:].partition("=")[0].replace("-", "_") for flag in flags if flag.startswith("--")}
        shown = without_groups(TrainFlags) if {"-h", "--help"} & set(flags) else TrainFlags
        words = ["--help" if flag == "--help-all" else flag for flag in flags]
        parsed = parse(shown, args=words, config=(tyro.conf.DisallowNone,))
        return function(**typed_values(parsed, typed)), False

    @wraps(function)
    def with_json(*arguments: Any, json: bool = False, **keywords: Any) -> tuple[Any, bool]:
        return function(*arguments, **keywords), json

    if has_json:
        signature = inspect.signature(function)
        flag = inspect.Parameter("json", inspect.Parameter.KEYWORD_ONLY, default=False, annotation=JsonFlag)
        with_json.__annotations__ = function.__annotations__ | {"json": JsonFlag}
        vars(with_json)["__signature__"] = signature.replace(
            parameters=[*signature.parameters.values(), flag]
        )
    return parse(with_json, args=flags, config=(tyro.conf.DisallowNone, tyro.conf.FlagCreatePairsOff))


def join_repeats(flags: list[str], names: tuple[str, ...]) -> list[str]:
    """Read `--labeled a --labeled b` as `--labeled a b`, where tyro would keep only the last."""
    groups: dict[str, list[str]] = {"": []}
    current = ""
    for word in flags:
        if word.startswith("--"):
            current, _, value = word.partition("=")
            if current in names:
                groups.setdefault(current, [current]).extend([value] if value else [])
                continue
            current = ""
        groups[current].append(word)
    return [word for group in groups.values() for word in group]


def typed_values(parsed: Any, typed: set[str], prefix: str = "") -> dict[str, Any]:
    """Only what was typed may beat a config file or a preset, even where it equals the default."""
    values = {}
    for name, value in vars(parsed).items():
        if is_dataclass(value):
            if group := typed_values(value, typed, f"{name}."):
                values[name] = group
        elif {prefix + name, f"{prefix}no_{name}"} & typed:
            values[name] = value
    return values
