"""The result of `CompiledModel.profile`: the time of each partition, transfer and node of a run."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Mapping
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

from hal import text
from hal.descriptors import FrozenModel
from hal.plugin.executor import ExecutorProfile, NodeTime
from hal.storage.atomic_write import write_atomically
from hal.storage.output_paths import FileFormat, check_extension

_MAX_NODE_ROWS, _MAX_TYPE_ROWS = 20, 10


class PartitionTime(ExecutorProfile):
    """One partition: its time on the host's clock, and its executor's own profile of the nodes."""

    index: int
    backend: str
    start: float
    seconds: float

    @property
    def title(self) -> str:
        """Its heading in reports."""
        return f"Partition {self.index} on {self.backend}" + " (simulated)" * self.simulated

    @property
    def counter_names(self) -> list[str]:
        """The names of the counters that any of its nodes has."""
        return list(dict.fromkeys(name for node in self.nodes for name in node.counters))

    @property
    def by_type(self) -> list[tuple[str, int, float]]:
        """Each operator type's node count and seconds, slowest first. Empty for few nodes."""
        times = defaultdict(list)
        for node in self.nodes if len(self.nodes) > _MAX_NODE_ROWS else ():
            times[node.type].append(node.seconds)
        rows = ((op_type, len(seconds), sum(seconds)) for op_type, seconds in times.items())
        return sorted(rows, key=lambda row: -row[2])


class TransferTime(FrozenModel):
    """One copy to or from a device's memory."""

    value: str
    target: str
    bytes: int
    start: float
    seconds: float


class Profile(FrozenModel):
    """The times of one run, in seconds. `str` formats it as tables."""

    seconds: float
    partitions: list[PartitionTime]
    transfers: list[TransferTime]

    @property
    def nodes(self) -> list[NodeTime]:
        """The nodes or kernels of all backends that report node times."""
        return [node for partition in self.partitions for node in partition.nodes]

    @property
    def steps(self) -> list[tuple[str, str, PartitionTime | TransferTime]]:
        """The label, location and time of each partition and transfer, in execution order."""
        steps: list[tuple[str, str, PartitionTime | TransferTime]] = [
            *((f"partition {p.index}", p.backend, p) for p in self.partitions),
            *(
                (f"transfer {t.value}, {text.format_byte_size(t.bytes)}", t.target, t)
                for t in self.transfers
            ),
        ]
        return sorted(steps, key=lambda step: step[2].start)

    def trace(self) -> dict[str, Any]:
        """Return the run in Chrome's trace event format, which Perfetto opens."""
        spans = []
        for p in self.partitions:
            name = f"partition {p.index}"
            spans.append(_Span(p.backend, name, p.start, p.seconds, p.counters))
            track = f"{name} nodes" + " (simulated)" * p.simulated
            for node in p.nodes:
                arguments = {"type": node.type, **node.counters}
                spans.append(_Span(track, node.name, p.start + node.start, node.seconds, arguments))
        for t in self.transfers:
            arguments = {"to": t.target, "bytes": t.bytes}
            spans.append(_Span("transfers", t.value, t.start, t.seconds, arguments))
        return {"traceEvents": _create_trace_events(spans), "displayTimeUnit": "ms"}

    def save_trace(self, path: str | os.PathLike[str]) -> None:
        """Write `trace()` to `path` as JSON."""
        check_extension(Path(path), FileFormat.JSON)
        with write_atomically(Path(path)) as temporary_path:
            temporary_path.write_bytes(text.to_json(self.trace()))

    def __str__(self) -> str:
        rows = [
            (label, location, _format_ms(step.seconds), f"{step.seconds / self.seconds:.0%}")
            for label, location, step in self.steps
        ]
        rows.append(("run", "", _format_ms(self.seconds), ""))
        tables = [text.format_table(["step", "on", "host ms", "share"], rows)]
        tables += (_format_partition(p) for p in self.partitions if p.nodes or p.counters)
        return "\n\n".join(tables)


class _Span(NamedTuple):
    track: str
    name: str
    start: float
    seconds: float
    arguments: Mapping[str, Any]


def _create_trace_events(spans: list[_Span]) -> list[dict[str, Any]]:
    """Convert `spans` to Chrome trace events.

    The format forbids partly overlapping spans on one thread, so a track may need several.
    """
    thread_ids: dict[tuple[str, int], int] = {}
    end_times: dict[tuple[str, int], int] = {}
    events = []
    for track, name, start, seconds, arguments in sorted(spans, key=lambda span: span.start):
        begin, end = round(start * 1e9), round((start + seconds) * 1e9)
        thread = next((track, n) for n in count() if end_times.get((track, n), begin) <= begin)
        end_times[thread] = end
        ids = {"pid": 1, "tid": thread_ids.setdefault(thread, len(thread_ids) + 1)}
        times = {"ts": begin / 1e3, "dur": (end - begin) / 1e3}
        events.append({"ph": "X", "name": name, "cat": track, **ids, **times, "args": arguments})
    metadata_events = [
        {"ph": "M", "name": "thread_name", "pid": 1, "tid": thread_id, "args": {"name": track}}
        for (track, _), thread_id in thread_ids.items()
    ]
    return metadata_events + events


def _format_partition(partition: PartitionTime) -> str:
    """Format all of its nodes in order if they have counters, or else the slowest nodes."""
    counter_names, title, nodes = partition.counter_names, partition.title, partition.nodes
    if not counter_names:
        nodes = tuple(sorted(nodes, key=lambda node: -node.seconds)[:_MAX_NODE_ROWS])
    if len(nodes) < len(partition.nodes):
        title += f", the slowest {len(nodes)} of {len(partition.nodes)} nodes"

    def format_row(node: NodeTime) -> list[str]:
        name = node.name if node.call_count == 1 else f"{node.name} ({node.call_count:,} calls)"
        counters = (format_counter(node.counters.get(c, "")) for c in counter_names)
        return [name, node.type, _format_ms(node.seconds), *counters]

    lines = [title]
    if nodes:
        seconds = sum(node.seconds for node in partition.nodes)
        total = NodeTime(name="total", seconds=seconds, counters=partition.counters)
        rows = list(map(format_row, (*nodes, total)))
        lines.append(text.format_table(["node", "type", "ms", *counter_names], rows))
    if types := [(t, n, _format_ms(seconds)) for t, n, seconds in partition.by_type]:
        lines += "", text.format_table(["slowest types", "nodes", "ms"], types[:_MAX_TYPE_ROWS])
    lines += (
        text.escape_control_characters(f"{name}: {format_counter(value)}")
        for name, value in partition.counters.items()
        if name not in counter_names
    )
    return "\n".join(lines)


def _format_ms(seconds: float) -> str:
    return f"{seconds * 1e3:.3f}"


def format_counter(value: float | str) -> str:
    """Format the value of a counter for a report."""
    if isinstance(value, str):
        return value
    return f"{value:,.0f}" if value % 1 == 0 or abs(value) >= 1000 else f"{value:.4g}"
