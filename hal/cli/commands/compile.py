"""`hal compile`."""

from pathlib import Path
from typing import Any

import click

import hal
from hal import text
from hal.cli import models
from hal.cli.compile_options import add_compile_options
from hal.cli.inputs import add_input_option
from hal.cli.paths import PATH, register_output
from hal.cli.printing import add_json_option, print_json
from hal.compilation.offline import compile_to_file
from hal.storage.output_paths import FileFormat
from hal.tools.progress import show_elapsed_time


@click.command()
@models.add_model_argument
@click.option("--output", type=PATH, help="The file to write. Default: MODEL with extension .hal.")
@add_input_option("Compile for the shapes in this .npy, .npz, .json or image file.")
@add_compile_options
@add_json_option
def run_command(
    model_path: Path,
    output: Path | None,
    input_specs: list[str],
    options: dict[str, Any],
    as_json: bool,
) -> None:
    """Compile a model into one deployable file. A backend in --backends may be offline."""
    output = output or model_path.with_suffix(".hal")
    register_output(output, FileFormat.COMPILED)
    with show_elapsed_time(f"Compiling {model_path.name}"):
        model = models.load_model(model_path, options)
        options = models.merge_saved_options(model_path, options)
        options = models.merge_input_shapes(input_specs, model, options)
        plan = compile_to_file(model, hal.Options.parse(options), output)
    if as_json:
        print_json({"output": output, "bytes": output.stat().st_size, "plan": plan})
    else:
        click.echo(f"{plan}\n\nWrote {output} ({text.format_byte_size(output.stat().st_size)})")
