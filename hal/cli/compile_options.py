"""The flags that correspond to the options of `hal.compile`."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, get_args

import click

from hal.cli.option_group import create_option_group
from hal.cli.paths import register_inputs
from hal.errors import OptionError
from hal.options import Power

_SHAPE_SYNTAX = "NAME=1,3,224,224"
_EXCLUDE_SYNTAX = "BACKEND=TYPE,NODE"
_HINT_SYNTAX = "BACKEND.KEY=VALUE"


def parse_hint_value(text: str) -> Any:
    """Parse a --hint value as JSON or text. A file that it names is registered as an input."""
    try:
        value = json.loads(text)
    except ValueError:
        value = text
    register_inputs([text, *_iterate_strings(value)])
    return value


def _iterate_strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _iterate_strings(item)


def _parse_hints(assignments: Sequence[str]) -> dict[str, dict[str, Any]]:
    hints: dict[str, dict[str, Any]] = defaultdict(dict)
    for assignment in assignments:
        qualified_key, _, value = assignment.partition("=")
        backend, separator, key = qualified_key.partition(".")
        if not separator:
            raise OptionError(f"--hint takes {_HINT_SYNTAX}, not {assignment!r}")
        hints[backend][key] = parse_hint_value(value)
    return dict(hints)


def _split_assignment(assignment: str, flag: str, syntax: str) -> tuple[str, str]:
    """Split at the last "=", because a name may contain one."""
    name, _, value = assignment.rpartition("=")
    if not name:
        raise OptionError(f"{flag} takes {syntax}, not {assignment!r}")
    return name, value


def _parse_dimension(text: str) -> int | tuple[str, ...] | None:
    if ".." in text:
        return tuple(text.split("..", 1))
    if text != "?" and not text.isdecimal():
        raise OptionError(f"--shape: {text!r} is not a size, a range such as 1..8, or ?")
    return None if text == "?" else int(text)


def _parse_shapes(assignments: Sequence[str]) -> dict[str, list[Any]]:
    shapes = {}
    for assignment in assignments:
        name, text = _split_assignment(assignment, "--shape", _SHAPE_SYNTAX)
        dimensions = filter(None, re.split("[,x]", text.strip("[]() ")))
        shapes[name] = [_parse_dimension(dimension.strip()) for dimension in dimensions]
    return shapes


def _parse_exclusions(assignments: Sequence[str]) -> dict[str, list[str]]:
    exclusions: dict[str, list[str]] = defaultdict(list)
    for assignment in assignments:
        backend, names = _split_assignment(assignment, "--exclude", _EXCLUDE_SYNTAX)
        exclusions[backend.strip()] += map(str.strip, names.split(","))
    return dict(exclusions)


def _parse_compile_options(
    backends: str | None,
    shape: Sequence[str],
    exclude: Sequence[str],
    hint: Sequence[str],
    max_partitions: int | None,
    power: str | None,
    threads: int | None,
    allow_fp16: bool,
    isolate: bool,
    no_cache: bool,
) -> dict[str, Any]:
    """Return only the options that were passed, so that a saved file's apply to the others."""
    options = {
        "backends": backends,
        "shapes": _parse_shapes(shape),
        "exclude": _parse_exclusions(exclude),
        "hints": _parse_hints(hint),
        "max_partitions": max_partitions,
        "power": power,
        "threads": threads,
        "allow_fp16": allow_fp16 or None,
        "isolate": isolate or None,
        "cache": False if no_cache else None,
    }
    return {name: value for name, value in options.items() if value not in (None, {})}


add_compile_options = create_option_group(
    "options",
    _parse_compile_options,
    click.option("--backends", metavar="A,B", help="The allowed backends, in priority order."),
    click.option("--shape", multiple=True, metavar=_SHAPE_SYNTAX, help="Set an input's shape."),
    click.option(
        "--exclude", multiple=True, metavar=_EXCLUDE_SYNTAX, help="Exclude nodes from a backend."
    ),
    click.option("--hint", multiple=True, metavar=_HINT_SYNTAX, help="Set a backend's own option."),
    click.option("--max-partitions", type=int, help="Maximum number of accelerator partitions."),
    click.option("--power", type=click.Choice(get_args(Power)), help="The power preference."),
    click.option("--threads", type=int, help="Number of CPU threads."),
    click.option("--allow-fp16", is_flag=True, help="Allow backends to compute in float16."),
    click.option("--isolate", is_flag=True, help="Run the drivers in a child process."),
    click.option("--no-cache", is_flag=True, help="Neither read nor write the compile cache."),
)
"""Passes `options` to the command: the keyword arguments for `hal.compile`."""
