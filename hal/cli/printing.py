"""Prints results to stdout and messages to stderr."""

from typing import Any

import click

from hal.text import escape_control_characters, to_json

add_json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def print_message(message: str) -> None:
    """Print `message` to stderr, with control characters escaped."""
    click.echo(escape_control_characters(message), err=True)


def print_json(result: Any) -> None:
    """Print built-in values or pydantic models as JSON. NaN and infinities become strings."""
    click.echo(to_json(result, indent=2))


def print_result(result: Any, as_json: bool) -> None:
    """Print a report as JSON or as its `str`."""
    if as_json:
        print_json(result)
    else:
        click.echo(result)
