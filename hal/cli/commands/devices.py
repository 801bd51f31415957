"""`hal devices`."""

import click

import hal
from hal import text
from hal.cli.printing import add_json_option, print_json


@click.command()
@add_json_option
def run_command(as_json: bool) -> None:
    """List the backends, and the reason for each plugin that provides none."""
    backends, plugins = hal.get_backends(offline=True), hal.get_plugins()
    if as_json:
        print_json({"backends": list(map(_serialize_backend, backends)), "plugins": plugins})
        return
    headers = "backend", "type", "status", "device", "driver"
    click.echo(text.format_table(headers, map(_format_row, backends)))
    notes = [(b.name, b.offline_reason or b.device.details.get("warning")) for b in backends]
    notes += ((f"plugin {plugin.name}", plugin.error or plugin.no_device) for plugin in plugins)
    for name, note in notes:
        if note:
            click.echo("\n" + text.escape_control_characters(f"{name}: {note}"))


def _serialize_backend(backend: hal.Backend) -> dict[str, object]:
    return {
        "name": backend.name,
        "id": backend.id,
        "status": backend.status,
        "reason": backend.offline_reason,
        "device": backend.device,
    }


def _format_row(backend: hal.Backend) -> list[object]:
    device = backend.device
    device_type = device.type + " (simulated)" * device.simulated
    return [backend.name, device_type, backend.status, device.name, device.version]
