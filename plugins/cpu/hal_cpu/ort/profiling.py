"""Converts ONNX Runtime's trace into one row per node."""

import json
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from hal.plugin import ExecutorProfile, NodeTime

_KERNEL_SUFFIX = "_kernel_time"
_CONTROL_FLOW_TYPES = ("If", "Loop", "Scan")
"""These get no row, because the nodes of their subgraphs do."""
_TRUNCATED = "the run exceeds ONNX Runtime's limit on trace events, so only its start is counted"


class _Event(NamedTuple):
    name: str
    op_type: str
    start_microseconds: int
    duration_microseconds: int


def read_profile(trace_path: Path, node_names: Mapping[str, str]) -> ExecutorProfile:
    """Return the last complete run in a trace. The calls of a node in a loop are summed.

    `node_names` maps the names that ONNX Runtime generated to the user's.
    """
    events = json.loads(trace_path.read_bytes(), strict=False, object_hook=_compact_event)
    run_indices = [index for index, event in enumerate(events) if event.name == "model_run"]
    # Events are recorded as they end, so a run's own event follows those of its nodes.
    first_index = run_indices[-2] if len(run_indices) > 1 else 0
    last_index = run_indices[-1] if run_indices else len(events)
    calls: dict[tuple[str, str], list[_Event]] = defaultdict(list)
    for event in events[first_index:last_index]:
        if event.name.endswith(_KERNEL_SUFFIX) and event.op_type not in _CONTROL_FLOW_TYPES:
            calls[event.name.removesuffix(_KERNEL_SUFFIX), event.op_type].append(event)
    if run_indices:
        run_start = events[last_index].start_microseconds
    else:
        run_start = min((group[0].start_microseconds for group in calls.values()), default=0)
    nodes = tuple(
        NodeTime(
            name=node_names.get(name, name),
            type=op_type,
            start=(group[0].start_microseconds - run_start) / 1e6,
            seconds=sum(event.duration_microseconds for event in group) / 1e6,
            call_count=len(group),
        )
        for (name, op_type), group in calls.items()
    )
    return ExecutorProfile(nodes=nodes, counters={} if run_indices else {"truncated": _TRUNCATED})


def _compact_event(fields: dict[str, Any]) -> Any:
    """Drop each event's shapes and thread statistics while parsing: a loop has many events."""
    if "ts" not in fields:
        return fields
    op_type = fields.get("args", {}).get("op_name", "")
    return _Event(fields["name"], op_type, fields["ts"], fields["dur"])
