"""`hal profile`."""

from pathlib import Path
from typing import Any

import click

from hal.cli import models
from hal.cli.compile_options import add_compile_options
from hal.cli.inputs import InputLoader, add_input_loader_options
from hal.cli.paths import PATH, add_html_option, register_output
from hal.cli.printing import add_json_option, print_result
from hal.storage.output_paths import FileFormat
from hal.tools.progress import show_elapsed_time


@click.command()
@models.add_model_argument
@add_input_loader_options
@click.option("--runs", type=click.IntRange(1), default=5, help="Report the median of this many.")
@click.option(
    "--output", "--trace", "trace_path", type=PATH, help="Write a Chrome trace, for Perfetto."
)
@add_html_option
@add_compile_options
@add_json_option
def run_command(
    model_path: Path,
    load_inputs: InputLoader,
    runs: int,
    trace_path: Path | None,
    html_path: Path | None,
    options: dict[str, Any],
    as_json: bool,
) -> None:
    """Show the time of each partition and node, with each backend's counters."""
    register_output(trace_path, FileFormat.JSON)
    register_output(html_path, FileFormat.HTML)
    with models.compile_model(model_path, options) as compiled:
        inputs = load_inputs(compiled.inputs)
        with show_elapsed_time(f"Profiling {model_path.name}"):
            profile = compiled.profile(inputs, runs=runs)
    if trace_path:
        profile.save_trace(trace_path)
    if html_path:
        from hal.tools.profile_page import write_profile_page

        write_profile_page(html_path, model_path.name, profile)
    print_result(profile, as_json)
