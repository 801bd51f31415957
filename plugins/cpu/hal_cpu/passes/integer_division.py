"""Keeps integer division from crashing the process.

x86 traps when the minimum int32 or int64 is divided by -1, and ONNX Runtime checks only for zero.
"""

from functools import partial

import numpy as np
import onnx_ir as ir

from hal.plugin import get_constant, graph_pass
from hal_cpu.ort.graph_editor import GraphEditor, find_nodes, replace_operator

_TRAPPING_TYPES = ir.DataType.INT32, ir.DataType.INT64


@graph_pass
def guard_integer_divisions(model: ir.Model) -> None:
    """Compute division by -1 as a multiplication, which wraps around."""
    editor = GraphEditor(model.graph, "divide")
    for node in find_nodes(model, "Div"):
        x, divisor = node.inputs[0], node.inputs[-1]
        if divisor is None or (dtype := divisor.dtype) not in _TRAPPING_TYPES:
            continue
        if (constant := get_constant(divisor)) is None or -1 in constant:
            add = editor.insert_before(node).add
            create_scalar = partial(np.array, dtype=dtype.numpy())
            is_minus_one = add("Cast", add("Equal", divisor, create_scalar(-1)), to=dtype)
            sign = add("Add", add("Mul", is_minus_one, create_scalar(-2)), create_scalar(1))
            replace_operator(node, "Mul", add("Div", x, add("Mul", divisor, sign)), sign)
