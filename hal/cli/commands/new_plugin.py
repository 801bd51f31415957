"""`hal new-plugin`."""

import shlex
from pathlib import Path

import click

from hal.cli.paths import PATH
from hal.cli.printing import add_json_option, print_json


@click.command()
@click.argument("directory", metavar="NAME", type=PATH)
@add_json_option
def run_command(directory: Path, as_json: bool) -> None:
    """Create the directory NAME: an installable plugin with a small, conforming backend."""
    from hal.conformance.scaffold import write_plugin

    paths = write_plugin(directory)
    if as_json:
        print_json({"backend": directory.name, "files": paths})
        return
    for path in paths:
        click.echo(f"Wrote {path}")
    # pip would interpret a bare name as a package on the index.
    target = shlex.quote(str(directory) if directory.is_absolute() else f"./{directory.as_posix()}")
    click.echo(f"\nNext:\n  pip install -e {target}\n  hal conformance {directory.name}")
