"""`hal verify`."""

from pathlib import Path
from typing import Any

import click

from hal.cli import models
from hal.cli.compile_options import add_compile_options
from hal.cli.inputs import InputLoader, add_input_loader_options
from hal.cli.paths import PATH, register_outputs
from hal.cli.printing import add_json_option, print_result
from hal.tools.progress import show_elapsed_time
from hal.tools.verify import verify
from hal.tools.verify.reproducer import list_reproducer_paths


@click.command()
@models.add_model_argument
@add_input_loader_options
@click.option("--trusted", metavar="A,B", help="The backends to compare with.")
@click.option("--every-node", is_flag=True, help="Check each node even if the outputs match.")
@click.option("--output", type=PATH, help="The directory for the reproducer of a failure.")
@add_compile_options
@add_json_option
def run_command(
    model_path: Path,
    load_inputs: InputLoader,
    trusted: str | None,
    every_node: bool,
    output: Path | None,
    options: dict[str, Any],
    as_json: bool,
) -> None:
    """Check a placement's outputs, and find the first incorrect node. Exits with 1 on a failure."""
    if output:
        register_outputs(list_reproducer_paths(output))
    options = models.merge_saved_options(model_path, options)
    with show_elapsed_time(f"Reading {model_path.name}"):
        model = models.load_model(model_path, options)
    inputs = load_inputs(models.get_input_descs(model, options))
    report = verify(model, inputs, trusted=trusted, every_node=every_node, output=output, **options)
    print_result(report, as_json)
    raise SystemExit(0 if report.ok else 1)
