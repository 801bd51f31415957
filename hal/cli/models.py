"""The MODEL argument: loads or compiles a model file or a saved compiled model."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click
import numpy as np

import hal
from hal.artifacts.archive import ModelArchive, is_model_archive
from hal.cli.option_group import Command
from hal.cli.paths import INPUT_PATH, register_inputs, register_output
from hal.compilation.input_shapes import narrow_input_shapes
from hal.descriptors import TensorDesc
from hal.storage.output_paths import FileFormat
from hal.storage.record_store import RecordStore
from hal.tools.array_files import read_inputs
from hal.tools.progress import show_elapsed_time


def add_model_argument(command: Command) -> Command:
    """Add MODEL, which is passed as `model_path`, and --signature."""
    add_signature_option = click.option(
        "--signature",
        help="The signature to use in a TFLite model.",
        expose_value=False,
        callback=lambda context, _, name: context.meta.update(signature=name),
    )
    add_argument = click.argument("model_path", metavar="MODEL", type=INPUT_PATH)
    return add_argument(add_signature_option(command))


def get_signature() -> str | None:
    """Return the value of --signature."""
    name: str | None = click.get_current_context().meta.get("signature")
    return name


def load_model(path: Path, options: dict[str, Any]) -> hal.Model:
    """Load a model file, or the portable model inside a saved compiled one."""
    if is_model_archive(path):
        return ModelArchive(path, RecordStore(options.get("cache", True))).load_model()
    model = hal.load(path, cache=options.get("cache", True), signature=get_signature())
    register_inputs(model.source_files)
    return model


def compile_model(path: Path, options: dict[str, Any]) -> hal.CompiledModel:
    """Compile a model file, or open a saved compiled one."""
    with show_elapsed_time(f"Compiling {path.name}"):
        if is_model_archive(path):
            return hal.load_compiled(path, **options)
        return hal.compile(load_model(path, options), **options)


def merge_saved_options(path: Path, options: dict[str, Any]) -> dict[str, Any]:
    """Return the options stored in `path`, if it is a saved file, overridden by `options`."""
    if is_model_archive(path):
        return ModelArchive(path, RecordStore(options.get("cache", True))).header.options | options
    return options


def get_input_descs(model: hal.Model, options: dict[str, Any]) -> list[TensorDesc]:
    """Return the inputs of `model`, with the option `shapes` applied."""
    return narrow_input_shapes(model.inputs, hal.Options.parse(options).shapes)


def merge_input_shapes(
    input_specs: Sequence[str], model: hal.Model, options: dict[str, Any]
) -> dict[str, Any]:
    """Return `options` with the shapes of the arrays in the --input files added to `shapes`."""
    inputs = read_inputs(input_specs, get_input_descs(model, options))
    shapes = {name: value.shape for name, value in inputs.items() if isinstance(value, np.ndarray)}
    return options | {"shapes": {**options.get("shapes", {}), **shapes}}


def register_weights_output(model: hal.Model, output_path: Path) -> None:
    """Register the weights file that saving `model` as `output_path` writes, if it needs one."""
    from hal.graph.serialization import list_output_paths

    for path in list_output_paths(model.load_graph(), output_path)[1:]:
        register_output(path, FileFormat.ONNX)
