"""Keeps ScatterND from losing updates.

With a reduction, several updates may have the same index. ONNX Runtime distributes them over
threads, which race on that element. Its ScatterElements has no such race.
"""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from hal.plugin import graph_pass
from hal_cpu.ort.graph_editor import GraphEditor, find_nodes, replace_operator


@graph_pass
def guard_scatter_reductions(model: ir.Model) -> None:
    """Replace each ScatterND that has a reduction with ScatterElements."""
    editor = GraphEditor(model.graph, "scatter")
    for node in find_nodes(model, "ScatterND"):
        if (reduction := node.attributes.get_string("reduction", "none")) != "none":
            _convert_to_scatter_elements(editor.insert_before(node), node, reduction)


def _convert_to_scatter_elements(builder: GraphEditor, node: ir.Node, reduction: str) -> None:
    """Reshape the data to a matrix with one row per index tuple. Ranks and sizes may be dynamic."""
    add = builder.add
    data, indices, updates = node.inputs
    shape, depth = add("Shape", data), add("Shape", indices, start=-1)
    indexed_shape = add("Slice", shape, [0], depth)
    row_length = add("ReduceProd", add("Slice", shape, depth, [np.iinfo(np.int64).max]))
    update_count = add("ReduceProd", add("Shape", indices, end=-1))

    def reshape_to_matrix(value: ir.Value | None, rows: ir.Value, columns: ir.Value) -> ir.Value:
        return add("Reshape", value, add("Concat", rows, columns, axis=0), allowzero=1)

    # GatherND on the row numbers resolves negative indices and rejects invalid ones.
    row_count = add("ReduceProd", indexed_shape)
    row_numbers = add(
        "Range", np.array(0, np.int64), add("Squeeze", row_count), np.array(1, np.int64)
    )
    rows = add("GatherND", add("Reshape", row_numbers, indexed_shape, allowzero=1), indices)
    updates = reshape_to_matrix(updates, update_count, row_length)
    rows = add("Expand", add("Reshape", rows, [-1, 1]), add("Shape", updates))
    result = add(
        "ScatterElements",
        reshape_to_matrix(data, row_count, row_length),
        rows,
        updates,
        reduction=reduction,
    )
    replace_operator(node, "Reshape", result, shape)
    node.attributes.add(ir.AttrInt64("allowzero", 1))
