"""Keeps ONNX Runtime 1.24 from removing a lossy cast that precedes a cast to bool."""

from typing import Any

import numpy as np
import onnx_ir as ir

from hal.plugin import graph_pass, iter_nodes
from hal_cpu.ort.graph_editor import GraphEditor


@graph_pass
def guard_casts_to_bool(model: ir.Model) -> None:
    """Insert an Abs between the two casts, because the first can turn a nonzero value into 0."""
    editor = GraphEditor(model.graph, "cast_to_bool")
    for node in list(iter_nodes(model.graph)):
        if node.op_type != "Cast" or node.outputs[0].dtype != ir.DataType.BOOL:
            continue
        x: Any = node.inputs[0]
        if x.dtype and x.dtype.numpy().kind in "fiu" and _follows_lossy_cast(x):
            node.replace_input_with(0, editor.insert_typed(node, "Abs", [x]))


def _follows_lossy_cast(value: Any) -> bool:
    while (node := value.producer()) and node.op_type in ("Cast", "Identity", "Transpose"):
        source = node.inputs[0]
        if source.dtype and not np.can_cast(source.dtype.numpy(), value.dtype.numpy()):
            return True
        if (value := source).dtype is None:
            break
    return False
