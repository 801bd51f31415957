"""Keeps empty tensors from WebGPU's kernels, some of which crash the process on them.

Static sizes of 0 are declined. For dynamic ones, the executor checks the inputs, and guard nodes
check the intermediate tensors that can be empty although no input is.
"""

from __future__ import annotations

from functools import partial

import onnx_ir as ir

from hal.plugin import get_constant, iter_nodes
from hal_cpu.ort.graph_editor import GraphEditor
from hal_providers.limits import NONEMPTY_GUARD_NAME

_CRASHING_OPERATORS = {"MatMul", "Einsum", "Conv", "ConvTranspose", "InstanceNormalization"}
_CRASHING_OPERATORS |= {"Gemm", "Attention", "MultiHeadAttention"}
_SHRINKING_OPERATORS = {
    *("Slice", "Split", "Pad", "Resize", "Range", "Expand", "Tile", "ConstantOfShape", "TopK"),
    *("Compress", "NonZero", "If", "Loop", "Scan"),
}
"""Their outputs can be empty when no input is. Convolutions and pools raise an error instead."""
_PAST_INPUTS = {"GroupQueryAttention": (3, 4), "MultiHeadAttention": (6, 7), "Attention": (4, 5)}
"""By operator: the key-value cache, which is empty in a decoder's first step."""


class GuardEmptyTensorsPass(ir.passes.InPlacePass):
    """Inserts the guard nodes, and records what the compiler must store about them."""

    def __init__(self) -> None:
        self.input_indices: list[int] = []
        """The graph inputs that the executor must check."""
        self.guard_outputs: list[ir.Value] = []

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        graph = model.graph
        required = {value for value in graph.inputs if not all(map(_accepts_empty, value.uses()))}
        guarded_values = []
        for node in reversed(list(iter_nodes(graph))):
            outputs = [value for value in node.outputs if value in required and _is_dynamic(value)]
            if outputs and _may_shrink(node):
                guarded_values += outputs
            elif outputs or _may_crash(node):
                required.update(_select_required_inputs(node))
        self.input_indices = [
            index for index, x in enumerate(graph.inputs) if x in required and _is_dynamic(x)
        ]
        editor = GraphEditor(graph, NONEMPTY_GUARD_NAME)
        self.guard_outputs = [_insert_guard(editor, value) for value in guarded_values]
        return ir.passes.PassResult(model, modified=bool(guarded_values))


def _insert_guard(editor: GraphEditor, value: ir.Value) -> ir.Value:
    """Reshape `value` to its own shape with each 0 replaced by 1, which fails if it is empty."""
    identity, int64 = editor.detach_consumers(value), ir.DataType.INT64
    insert = partial(editor.insert_typed, identity)  # `has_small_outputs` needs the types
    shape = insert("Shape", [value], int64)
    # Max accepts integers only from opset 12.
    increments = insert("Cast", [insert("Equal", [shape, [0]], ir.DataType.BOOL)], int64, to=int64)
    result = insert("Reshape", [value, insert("Add", [shape, increments])])
    identity.replace_input_with(0, result)
    if (known_shape := identity.outputs[0].shape) is not None:
        result.shape = ir.Shape([size if isinstance(size, int) else None for size in known_shape])
    return result


def _is_dynamic(value: ir.Value) -> bool:
    is_tensor = isinstance(value.type, ir.TensorType)
    return is_tensor and (value.shape is None or not value.shape.is_static())


def _has_static_size(value: ir.Value | None, axis: int) -> bool:
    return value is not None and value.shape is not None and isinstance(value.shape[axis], int)


def _accepts_empty(use: tuple[ir.Node, int]) -> bool:
    node, index = use
    is_cache = index in _PAST_INPUTS.get(node.op_type, ())
    return is_cache or node.op_type in ("Concat", "Shape", "Size")


def _may_crash(node: ir.Node) -> bool:
    if node.op_type == "MatMul":  # only on an empty inner dimension
        return not _has_static_size(node.inputs[0], -1)
    return node.op_type in _CRASHING_OPERATORS


def _may_shrink(node: ir.Node) -> bool:
    constants = dict(enumerate(map(get_constant, node.inputs)))
    if node.op_type == "Slice" and (axes := constants.get(3)) is not None:
        return not all(_has_static_size(node.outputs[0], axis) for axis in axes.tolist())
    if node.op_type == "Split":
        axis = node.attributes.get_int("axis", 0)
        return not all(_has_static_size(value, axis) for value in node.outputs)
    if node.op_type == "Pad" and (pads := constants.get(1)) is not None:
        return bool((pads < 0).any())
    if node.op_type == "Resize" and (scales := constants.get(2)) is not None and scales.size:
        return bool((scales < 1).any())
    return node.op_type in _SHRINKING_OPERATORS


def _select_required_inputs(node: ir.Node) -> list[ir.Value]:
    """Return the inputs that must be non-empty for the outputs of `node` to be non-empty."""
    past_indices = _PAST_INPUTS.get(node.op_type, ())
    inputs = [value for i, value in enumerate(node.inputs) if value and i not in past_indices]
    if node.op_type != "Concat":
        return inputs
    # One is enough. Prefer one that needs no check, and avoid a cache, which is a graph input.
    if any(not _is_dynamic(value) and 0 not in (value.shape or ()) for value in inputs):
        return []
    return [max(reversed(inputs), key=lambda value: not value.is_graph_input())]
