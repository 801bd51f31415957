"""The flags that supply a model's inputs: files, image preprocessing and the random seed."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import click
import numpy as np

from hal.cli.option_group import Command, Decorator, create_option_group
from hal.cli.paths import register_inputs
from hal.cli.printing import print_message
from hal.descriptors import TensorDesc
from hal.errors import format_names
from hal.options import validate_settings
from hal.runtime.random_inputs import generate_random_inputs
from hal.tools.array_files import read_inputs
from hal.tools.images import ImageOptions

InputLoader = Callable[[Sequence[TensorDesc]], dict[str, Any]]
"""Returns the inputs for a model's input descriptors."""


def _parse_image_options(mean: str | None, std: str | None, fit: str) -> ImageOptions:
    statistics = {name: text.split(",") for name, text in (("mean", mean), ("std", std)) if text}
    return validate_settings(ImageOptions, {**statistics, "fit": fit}, "option")


add_image_options = create_option_group(
    "image_options",
    _parse_image_options,
    click.option("--mean", metavar="R,G,B", help="Subtracted from pixels scaled to 0..1."),
    click.option("--std", metavar="R,G,B", help="Divides pixels after --mean is subtracted."),
    click.option(
        "--fit",
        type=click.Choice(["stretch", "crop"]),
        default="stretch",
        help="How an image is resized.",
    ),
)
"""Passes `image_options` to the command."""


def add_input_option(help_text: str) -> Decorator:
    """Return a decorator that passes the values of --input to the command as `input_specs`."""
    return click.option(
        "--input",
        "input_specs",
        multiple=True,
        metavar="[NAME=]FILE",
        help=help_text,
        callback=_register_input_specs,
    )


def _register_input_specs(_: click.Context, __: object, specs: Sequence[str]) -> Sequence[str]:
    # Which "=" ends NAME is unknown until the model is loaded, so every suffix is registered.
    for parts in (spec.split("=") for spec in specs):
        register_inputs("=".join(parts[index:]) for index in range(len(parts)))
    return specs


def add_input_loader_options(command: Command) -> Command:
    """Add --input, --seed and the image options, and pass `load_inputs`, an `InputLoader`."""
    add_options = create_option_group(
        "load_inputs",
        lambda input_specs, seed, image_options: partial(
            _load_inputs, input_specs, seed, image_options
        ),
        add_input_option("An .npy, .npz, .json or image file. Default: random inputs."),
        click.option("--seed", type=click.IntRange(0), default=0, help="Seed of random inputs."),
    )
    return add_image_options(add_options(command))


def _load_inputs(
    input_specs: Sequence[str], seed: int, image_options: ImageOptions, descs: Sequence[TensorDesc]
) -> dict[str, Any]:
    if input_specs or not descs:
        return read_inputs(input_specs, descs, image_options)
    inputs = generate_random_inputs(descs, seed)
    shapes = format_names(f"{name} {list(np.shape(value))}" for name, value in inputs.items())
    click.get_current_context().meta["has_random_inputs"] = True
    print_message(f"No --input: using random inputs (seed {seed}): {shapes}")
    return inputs
