"""Tracks the files that the current command reads and writes, and rejects conflicts."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

import click

from hal.errors import OptionError
from hal.storage.output_paths import (
    FileFormat,
    check_extension,
    check_inputs_preserved,
    check_outputs_distinct,
    resolve_path,
)


@dataclass
class _CommandPaths:
    """Each addition is checked against the other list, so additions may come in any order."""

    inputs: list[Path] = field(default_factory=list)
    outputs: list[Path] = field(default_factory=list)


def _get_command_paths() -> _CommandPaths:
    meta = click.get_current_context().meta
    paths: _CommandPaths = meta.setdefault(__name__, _CommandPaths())
    return paths


def register_inputs(input_paths: Iterable[str | Path]) -> None:
    """Record files that the command reads. Raises `OptionError` if one is an output."""
    # Some readers expand a leading "~", and others do not.
    variants = (text for path in input_paths for text in (path, os.path.expanduser(path)))
    existing_paths = [Path(text) for text in dict.fromkeys(variants) if os.path.isfile(text)]
    paths = _get_command_paths()
    paths.inputs += existing_paths
    check_inputs_preserved(paths.outputs, existing_paths)


def register_outputs(output_paths: Iterable[Path]) -> None:
    """Record files that the command writes. Raises `OptionError` for an input or a duplicate."""
    paths = _get_command_paths()
    paths.outputs += output_paths
    check_inputs_preserved(paths.outputs, paths.inputs)
    check_outputs_distinct(paths.outputs)


def register_output(path: Path | None, file_format: FileFormat | None) -> None:
    """Record `path`, unless it is None, and check that it is writable and fits `file_format`."""
    if path is None:
        return
    register_outputs([path])
    directory = resolve_path(path).parent
    for problem, applies in (
        ("it is a directory", path.is_dir()),
        ("it is read-only", path.exists() and not os.access(path, os.W_OK)),
        ("its directory does not exist", not (path.exists() or directory.is_dir())),
        ("its directory is read-only", not (path.exists() or os.access(directory, os.W_OK))),
    ):
        if applies:
            raise OptionError(f"cannot write {path}: {problem}")
    if file_format:
        check_extension(path, file_format)


class _InputPath(click.Path):
    def convert(
        self,
        value: str | os.PathLike[str],
        param: click.Parameter | None,
        ctx: click.Context | None,
    ) -> str | bytes | os.PathLike[str]:
        register_inputs([Path(value)])
        return super().convert(value, param, ctx)


INPUT_PATH = _InputPath(path_type=Path)
"""The type of a parameter that names a file to read. It registers that file."""

PATH = click.Path(path_type=Path)
"""The type of any other path parameter. The command registers the files itself."""

add_html_option = click.option("--html", "html_path", type=PATH, help="Write an HTML report.")
