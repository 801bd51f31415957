"""The record of where each node runs, and why."""

from __future__ import annotations

from collections.abc import Mapping

from hal.descriptors import Dim, FrozenModel
from hal.errors import format_names
from hal.text import escape_control_characters, format_byte_size, format_table

HOST = "host"
Shapes = Mapping[str, tuple[Dim, ...]]
"""Input shapes, by input name."""


class StaticShapesRequired:
    """There is no plan, because an input is dynamic and a candidate backend needs static shapes."""

    def __init__(self, reason: str | None = None) -> None:
        self.reason = reason
        """Why a backend with symbolic shapes cannot compile the model for all shapes."""


class Partition(FrozenModel):
    """Nodes that one backend compiles and runs together, by their names in the user's model."""

    backend: str
    nodes: list[str]
    inputs: list[str]
    outputs: list[str]


class Transfer(FrozenModel):
    """A value that moves between backends, or between an accelerator and the app (`host`)."""

    value: str
    source: str
    target: str
    bytes: int | None
    """None if the shape is known only at run time."""


class Declined(FrozenModel):
    """Nodes that a backend does not run, for one reason."""

    backend: str
    reason: str
    nodes: list[str]


class Rewrite(FrozenModel):
    """Nodes that were rewritten for a backend. `how` names the method or the plugin."""

    backend: str
    how: str
    nodes: list[str]


class Measurement(FrozenModel):
    """One candidate plan of automatic selection."""

    backends: list[str]
    seconds: float | None
    verdict: str


class Plan(FrozenModel):
    """Where a model's nodes run. `str` formats it as tables."""

    partitions: list[Partition] = []
    transfers: list[Transfer] = []
    declined: list[Declined] = []
    rewrites: list[Rewrite] = []
    unsupported: list[str] = []
    """Nodes that no allowed backend runs. Only `explain` returns such a plan."""
    folded: list[str] = []
    """Nodes that depend on no input's data, and were computed while compiling."""
    notes: list[str] = []
    measurements: list[Measurement] = []
    shapes: dict[str, tuple[Dim, ...] | None] = {}
    """The input shapes that the plan is for."""

    @property
    def backends(self) -> list[str]:
        """The backends that have a partition, in order of first use."""
        return list(dict.fromkeys(partition.backend for partition in self.partitions))

    @property
    def bytes_transferred(self) -> int:
        """The bytes that each run transfers, not counting values of dynamic size."""
        return sum(transfer.bytes or 0 for transfer in self.transfers)

    def with_notes(self, notes: list[str]) -> Plan:
        """Return a copy with these notes appended."""
        return self.model_copy(update={"notes": list(dict.fromkeys([*self.notes, *notes]))})

    def __str__(self) -> str:
        rows = [(i, p.backend, *_summarize_nodes(p.nodes)) for i, p in enumerate(self.partitions)]
        sections = [format_table(["partition", "backend", "nodes", "names"], rows)]
        if self.transfers:
            dynamic_count = sum(transfer.bytes is None for transfer in self.transfers)
            size = format_byte_size(self.bytes_transferred)
            if dynamic_count == len(self.transfers):
                size = "of dynamic size"
            elif dynamic_count:
                size += f", not counting {dynamic_count} of dynamic size"
            sections.append(f"Transfers: {len(self.transfers)} values, {size}")
        if declined := [(d.backend, d.reason, *_summarize_nodes(d.nodes)) for d in self.declined]:
            sections.append(format_table(["declined by", "reason", "nodes", "names"], declined))
        if rewrites := [(r.backend, r.how, *_summarize_nodes(r.nodes)) for r in self.rewrites]:
            sections.append(format_table(["rewritten for", "how", "nodes", "names"], rewrites))
        if measurements := [
            (",".join(m.backends), f"{m.seconds * 1e3:.3f}" if m.seconds else "-", m.verdict)
            for m in self.measurements
        ]:
            sections.append(format_table(["measured", "ms", "verdict"], measurements))
        notes = list(self.notes)
        if self.unsupported:
            notes.append(f"no allowed backend runs {format_names(self.unsupported)}")
        if self.folded:
            notes.append(f"computed while compiling: {format_names(self.folded, 3)}")
        if notes:
            sections.append("\n".join(f"Note: {escape_control_characters(n)}" for n in notes))
        return "\n\n".join(sections)


def _summarize_nodes(nodes: list[str]) -> tuple[int, str]:
    return len(nodes), format_names(nodes, 3)
