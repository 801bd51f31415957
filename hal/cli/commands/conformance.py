"""`hal conformance`."""

from pathlib import Path
from typing import Any

import click

import hal
from hal.cli.compile_options import parse_hint_value
from hal.cli.paths import INPUT_PATH, add_html_option, register_output
from hal.cli.printing import add_json_option, print_result
from hal.storage.output_paths import FileFormat


@click.command()
@click.argument("backend")
@click.option(
    "--case",
    "cases",
    multiple=True,
    metavar="PATTERN",
    help="Run only the cases whose id has these parts, such as Conv, op/*/float16 or contract.",
)
@click.option("--sample", type=int, metavar="N", help="Run N cases of each operator in each group.")
@click.option("--known-failures", type=INPUT_PATH, help='TOML lines of "PATTERN" = "reason".')
@click.option("--hint", multiple=True, metavar="KEY=VALUE", help="Set a backend's own option.")
@click.option("--seed", type=int, help="Seed of the generated cases.")
@click.option("--timeout", type=float, metavar="SECONDS", help="Timeout of each case.")
@click.option("--plan-only", is_flag=True, help="Only query which cases the backend supports.")
@add_json_option
@add_html_option
def run_command(
    backend: str, hint: tuple[str, ...], as_json: bool, html_path: Path | None, **settings: Any
) -> None:
    """Check that a backend declines or passes each case. Exits with 1 on a failure."""
    from hal import conformance

    register_output(html_path, FileFormat.HTML)
    hints = {}
    for key, separator, value in (assignment.partition("=") for assignment in hint):
        if not separator:
            raise hal.OptionError(f"--hint takes KEY=VALUE, not {key!r}")
        hints[key.removeprefix(f"{backend}.")] = parse_hint_value(value)
    settings = {name: value for name, value in settings.items() if value is not None}
    report = conformance.run(backend, hints=hints, **settings)
    print_result(report, as_json)
    if html_path:
        report.write_html(html_path)
    if not report.ok:
        raise SystemExit(1)
