"""Keeps empty tensors away from the kernels that abort the process on them.

Those are GRU and LSTM, for an empty batch, GRU for an empty sequence, some forms of Einsum, and
Unique along an axis. LSTM and RNN also drop their initial state over an empty sequence.
"""

from collections.abc import Iterator
from functools import partial, reduce
from typing import Any

import numpy as np
import onnx_ir as ir

from hal.plugin import graph_pass, iter_nodes
from hal_cpu.branching import FallbackBuilder, wrap_in_if
from hal_cpu.ort.graph_editor import GraphEditor

_RECURRENT_LAYERS = {
    ("", "GRU"),
    ("", "LSTM"),
    ("", "RNN"),
    ("com.microsoft", "DynamicQuantizeLSTM"),
}


@graph_pass
def guard_empty_inputs(model: ir.Model) -> None:
    """Wrap each such node in an If, unless its inputs are statically non-empty."""
    editor = GraphEditor(model.graph, "empty")
    for node in list(iter_nodes(model.graph)):
        if (node.domain, node.op_type) in _RECURRENT_LAYERS:
            _guard_node(editor, node, node.inputs[:1], _build_empty_recurrence)
        elif (node.domain, node.op_type) == ("", "Einsum"):
            _guard_node(editor, node, node.inputs, _build_empty_einsum)
        elif (node.domain, node.op_type) == ("", "Unique") and "axis" in node.attributes:
            _guard_node(editor, node, node.inputs, _build_empty_unique)


def _may_be_empty(value: ir.Value) -> bool:
    return value.shape is None or not all(isinstance(size, int) and size for size in value.shape)


def _guard_node(
    editor: GraphEditor, node: ir.Node, operands: Any, build_fallback: FallbackBuilder
) -> None:
    builder = editor.insert_before(node)
    if sizes := [builder.add("Size", x) for x in operands if _may_be_empty(x)]:
        flags = (builder.add("Cast", size, to=ir.DataType.BOOL) for size in sizes)
        wrap_in_if(editor, node, reduce(partial(builder.add, "And"), flags), build_fallback)


def _build_empty_unique(builder: GraphEditor, node: Any) -> Iterator[ir.Value]:
    """Yield the outputs of the Unique `node` for an empty input.

    All slices of an empty tensor are equal, like the elements of a vector of zeros.
    """
    add = builder.add
    x, axis = node.inputs[0], node.attributes.get_int("axis")
    zeros = add("Expand", np.zeros(1, np.float32), add("Gather", add("Shape", x), [axis]))
    _, indices, inverse_indices, counts = builder.add_node("Unique", [zeros], outputs=4)
    results = [add("Gather", x, indices, axis=axis), indices, inverse_indices, counts]
    for result, output in zip(results, node.outputs, strict=False):
        if output.name:
            yield add("Identity", result)


def _build_empty_recurrence(builder: GraphEditor, layer: Any) -> Iterator[ir.Value]:
    """Yield an empty output sequence, and each initial state unchanged."""
    add = builder.add
    (x, weights), attributes = layer.inputs[:2], layer.attributes
    steps, batch = (add("Gather", add("Shape", x), [axis]) for axis in (0, 1))
    directions = [1 + (attributes.get_string("direction") == "bidirectional")]
    state_shape: list[Any] = [directions, batch, [attributes.get_int("hidden_size")]]
    dtype = np.float32 if layer.domain else (x.dtype or weights.dtype).numpy()
    for index in (index for index, output in enumerate(layer.outputs) if output.name):
        if 0 < index < len(layer.inputs) - 4 and (initial := layer.inputs[4 + index]):
            yield add("Identity", initial)
        else:  # Tile exists in every opset
            sizes = state_shape if index else [steps, *state_shape]
            yield add("Tile", np.zeros([1] * len(sizes), dtype), add("Concat", *sizes, axis=0))


def _build_empty_einsum(builder: GraphEditor, einsum: Any) -> Iterator[ir.Value]:
    """Yield zeros in the shape of the result. The label * stands for an ellipsis."""
    add = builder.add
    equation = einsum.attributes.get_string("equation").replace(" ", "").replace("...", "*")
    left, arrow, result = equation.partition("->")
    terms = list(zip(left.split(","), einsum.inputs, strict=True))
    if not arrow:
        result = "".join(sorted(c for c in set(left) - {","} if c == "*" or left.count(c) == 1))

    def build_sizes(label: str) -> ir.Value:
        """Return the sizes of the axes of `label`, broadcast over the operands."""
        broadcast: Any = np.array(False)
        for term, x in (pair for pair in terms if label in pair[0]):
            index = term.index(label)
            start = index - len(term) if "*" in term[:index] else index
            end = index + 1 - len(term) if "*" in term[: index + 1] else index + 1
            last = end or np.iinfo(np.int64).max
            broadcast = add("Expand", broadcast, add("Slice", add("Shape", x), [start], [last]))
        return add("Shape", broadcast)

    flattened = add("Reshape", einsum.inputs[0], [-1])
    zero = add("Einsum", add("Slice", flattened, [0], [0]), equation="i->")  # of the operands' type
    shape = [build_sizes(label) for label in result if label in left]
    yield add("Expand", zero, add("Concat", *shape, axis=0)) if shape else zero
