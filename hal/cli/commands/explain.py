"""`hal explain`."""

from pathlib import Path
from typing import Any

import click

import hal
from hal.cli import models
from hal.cli.compile_options import add_compile_options
from hal.cli.inputs import add_input_option
from hal.cli.paths import PATH, register_output
from hal.cli.printing import add_json_option, print_json
from hal.compilation.planning import explain_placement
from hal.storage.output_paths import FileFormat
from hal.text import escape_control_characters
from hal.tools.progress import show_elapsed_time


@click.command()
@models.add_model_argument
@add_input_option("Plan for the shapes in this .npy, .npz, .json or image file.")
@add_compile_options
@click.option("--html", "--output", "html_path", type=PATH, help="Write an HTML report.")
@add_json_option
def run_command(
    model_path: Path,
    input_specs: list[str],
    options: dict[str, Any],
    html_path: Path | None,
    as_json: bool,
) -> None:
    """Show each node's backend and the reason for it, without compiling."""
    register_output(html_path, FileFormat.HTML)
    options = models.merge_saved_options(model_path, options)
    with show_elapsed_time(f"Planning {model_path.name}"):
        model = models.load_model(model_path, options)
        options = models.merge_input_shapes(input_specs, model, options)
        placement = explain_placement(model, hal.Options.parse(options))
    if html_path:
        from hal.tools.plan_page import write_plan_page

        write_plan_page(html_path, model_path.name, placement)
    if as_json:
        print_json(placement.plan)
    else:
        for direction, descs in (("Input", model.inputs), ("Output", model.outputs)):
            for desc in descs:
                click.echo(escape_control_characters(f"{direction} {desc.name}: {desc}"))
        click.echo(f"\n{placement.plan}")
    if node_count := len(placement.plan.unsupported):
        raise hal.UnsupportedError(f"no allowed backend runs {node_count} node(s); add a fallback")
