"""Renders a placement as an HTML page, with a top-down graph that is colored by backend."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import cycle
from pathlib import Path

from hal.graph.view import get_user_name
from hal.planning.placement import Placement
from hal.tools.pages import write_page

_BOX_WIDTH, _BOX_HEIGHT = 164, 32
_COLUMN_PITCH, _ROW_PITCH = 184, 50
_MARGIN = 20
_MAX_LABEL_LENGTH = 25
_BACKEND_COLORS = ("#8fd0f5", "#ffc773", "#97dfb5", "#d9b8f0", "#f5e97a", "#b9c3ce")
_IO_COLOR, _UNSUPPORTED_COLOR = "#ffffff", "#ff9d94"


@dataclass
class _Box:
    """An operator, a graph input or a graph output in the drawing."""

    kind: str
    name: str
    color: str
    tooltip: str
    sources: list[_Box]
    nodes: Sequence[str] = ()
    """The names of the user's nodes that it represents."""
    x: int = 0
    y: int = 0


def write_plan_page(path: Path, model_name: str, placement: Placement) -> None:
    """Write a self-contained page. A node's tooltip lists its output types and decline reasons."""
    plan = placement.plan
    colors = dict(zip(plan.backends, cycle(_BACKEND_COLORS), strict=False))
    boxes = _create_boxes(placement, colors)
    _assign_positions(boxes)
    write_page(
        path,
        "tools/templates/plan.html",
        title=f"Placement of {model_name}",
        plan=plan,
        colors=colors | ({"no backend": _UNSUPPORTED_COLOR} if plan.unsupported else {}),
        boxes=boxes,
        edges=[_route_edge(source, box) for box in boxes for source in box.sources],
        box_indices={node: index for index, box in enumerate(boxes) for node in box.nodes},
        box_width=_BOX_WIDTH,
        box_height=_BOX_HEIGHT,
        width=max(box.x for box in boxes) + _COLUMN_PITCH + _MARGIN,
        height=max(box.y for box in boxes) + _ROW_PITCH + _MARGIN,
        truncate_label=_truncate_label,
    )


def _truncate_label(text: str) -> str:
    return text if len(text) <= _MAX_LABEL_LENGTH else "…" + text[1 - _MAX_LABEL_LENGTH :]


def _create_boxes(placement: Placement, colors: dict[str, str]) -> list[_Box]:
    """Return the boxes in topological order."""
    graph = placement.graph
    partitions = {
        op: (i, c.backend.name) for i, c in enumerate(placement.partitions) for op in c.ops
    }
    decline_reasons = defaultdict(list)
    for declined in placement.plan.declined:
        for node in declined.nodes:
            decline_reasons[node].append(f"declined by {declined.backend}: {declined.reason}")
    producers = {
        operand.value: _Box("input", operand.name, _IO_COLOR, f"{operand.name}: {operand.desc}", [])
        for operand in graph.inputs
    }
    boxes = list(producers.values())
    for op in graph.ops:
        name, (index, backend) = get_user_name(op.node), partitions.get(op, (None, ""))
        lines = [name, f"partition {index} on {backend}" if backend else "no backend"]
        lines += decline_reasons[name]
        lines += (f"output {output.desc}" for output in op.outputs if output)
        kind = f"{op.type}{' (quantized)' * op.quantized}"
        sources = [producers[value] for value in dict.fromkeys(op.reads) if value in producers]
        color = colors.get(backend, _UNSUPPORTED_COLOR)
        boxes.append(_Box(kind, name, color, "\n".join(lines), sources, op.user_names))
        producers |= dict.fromkeys(op.writes, boxes[-1])
    for output in graph.outputs:
        sources = [producers[output.value]] if output.value in producers else []
        tooltip = f"{output.name}: {output.desc}"
        boxes.append(_Box("output", output.name, _IO_COLOR, tooltip, sources))
    return boxes


def _assign_positions(boxes: list[_Box]) -> None:
    """Put each box one row below its sources, in the leftmost source's column if that is free."""
    occupied_columns: dict[int, set[int]] = defaultdict(set)
    for box in boxes:
        box.y = max((source.y + _ROW_PITCH for source in box.sources), default=0)
        box.x = min((source.x for source in box.sources), default=0)
        if box.x in occupied_columns[box.y]:
            box.x = max(occupied_columns[box.y]) + _COLUMN_PITCH
        occupied_columns[box.y].add(box.x)


def _route_edge(source: _Box, target: _Box) -> tuple[str, bool]:
    """Return the edge's SVG path, and whether it connects two different backends."""
    x0, y0 = source.x + _BOX_WIDTH / 2, source.y + _BOX_HEIGHT
    x1, y1 = target.x + _BOX_WIDTH / 2, target.y
    path = f"M{x0},{y0} C{x0},{y0 + 12} {x1},{y1 - 12} {x1},{y1}"
    if target.y - source.y > _ROW_PITCH:  # Follow the gap between columns, to avoid other boxes.
        gap = source.x + (_BOX_WIDTH + _COLUMN_PITCH) / 2
        path = f"M{x0},{y0} Q{gap},{y0} {gap},{y0 + 14} V{y1 - 14} Q{gap},{y1 - 6} {x1},{y1}"
    return path, _IO_COLOR != source.color != target.color != _IO_COLOR
