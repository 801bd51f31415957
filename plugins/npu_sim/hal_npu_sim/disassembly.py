"""Formats a command stream as text, for the `dump` hint."""

from collections.abc import Iterator

from hal_npu_sim.commands import Command, Region, Stream
from hal_npu_sim.timing import simulate_timeline


def disassemble_stream(stream: Stream) -> Iterator[str]:
    """Yield a line per command, with its index and simulated cycles, grouped by layer."""
    yield f"# {stream.hardware}"
    yield "# A region is memory@address type[shape]/(strides in bytes). Cycles are simulated."
    yield from (f"input  {_format_region(region)}" for region in stream.inputs)
    yield from (f"output {_format_region(region)}" for region in stream.outputs)
    layer = None
    for index, (start, end) in enumerate(simulate_timeline(stream)[0]):
        command = stream.commands[index]
        if command.layer != layer:
            layer = command.layer
            yield f"\nlayer {stream.layers[layer].name!r} ({stream.layers[layer].type})"
        yield f"{index:6}  {f'{start}..{end}':>19}  {_format_command(command)}"


def _format_command(command: Command) -> str:
    settings = dict(vars(command.operation))
    parts = [f"{settings.pop('kind').upper():11}", _format_region(command.write), "<-"]
    parts.append(", ".join(map(_format_region, command.reads)))
    parts += (f"{name}={value}" for name, value in settings.items())
    if command.origin:
        parts.append(f"origin={command.origin}")
    if partial := command.partial:
        step = "start" if partial.first else "finish" if partial.last else "add to"
        parts.append(f"{step} {_format_region(partial.region)}")
    if command.waits >= 0:
        parts.append(f"after {command.waits}")
    return " ".join(parts)


def _format_region(region: Region) -> str:
    shape, strides = (",".join(map(str, numbers)) for numbers in (region.shape, region.strides))
    return f"{region.memory}@{region.address:#x} {region.dtype}[{shape}]/({strides})"
