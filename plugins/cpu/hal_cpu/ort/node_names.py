"""Maps the node names that ONNX Runtime generates to the user's, for profiles.

On x86 it converts convolutions and pools to the NCHWc layout, and names each after its output.
"""

from __future__ import annotations

import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from hal.plugin import Graph

_NAMES_FILE = "names.json"
_NCHWC_SUFFIX = "_nchwc"
_RENAMED_TYPES = {"AveragePool", "Conv", "GlobalAveragePool", "GlobalMaxPool", "MaxPool", "Resize"}
_FUSED_TYPES = {"Add", "BatchNormalization", "Clip", "HardSigmoid", "LeakyRelu", "Mul", "Relu"}
_FUSED_TYPES |= {"Sigmoid", "Tanh"}


def write_node_names(graph: Graph, directory: Path) -> None:
    """Store the user's node name for each name that the NCHWc transformer may generate."""
    names_by_output: dict[Any, str | None] = {}
    for node in graph.ir.graph:
        if node.op_type in _RENAMED_TYPES:
            names_by_output[node.outputs[0]] = node.name
        elif node.op_type in _FUSED_TYPES and node.inputs[0] in names_by_output:
            names_by_output[node.outputs[0]] = names_by_output[node.inputs[0]]
    if names_by_output:
        node_names = {
            f"{value.name}{_NCHWC_SUFFIX}": name for value, name in names_by_output.items()
        }
        (directory / _NAMES_FILE).write_text(json.dumps(node_names), encoding="ascii")


def read_node_names(directory: Path) -> dict[str, str]:
    """Return the mapping that `write_node_names` stored in `directory`."""
    return (
        json.loads((directory / _NAMES_FILE).read_bytes())
        if (directory / _NAMES_FILE).exists()
        else {}
    )
