"""Proves which integer operators stay exact on a provider that narrows integers.

Such a provider stores int64 as int32, and computes some operators in float32. A node is exact if
its operands are at most `MAX_EXACT_INTEGER` in magnitude, or if its results serve only as indices
and sizes, which a valid model keeps within the dimensions of its tensors.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import onnx_ir as ir

from hal.plugin import Array, get_constant, iter_nodes
from hal_providers.limits import MAX_DYNAMIC_SIZE

MAX_EXACT_INTEGER = 2**24
"""float32 represents every integer up to this magnitude."""

_WIDE_TYPES = (ir.DataType.INT64, ir.DataType.UINT64, ir.DataType.UINT32)

_INDEX_INPUTS = {
    **dict.fromkeys(
        (
            *("Gather", "GatherElements", "GatherND", "GatherBlockQuantized", "Scatter"),
            *("ScatterElements", "ScatterND", "Reshape", "Expand", "Tile", "Squeeze", "Unsqueeze"),
            *("Split", "TopK", "CumSum", "OneHot", "ReverseSequence", "CenterCropPad"),
            *("AffineGrid", "SplitToSequence", "SequenceAt", "ReduceL1", "ReduceL2", "ReduceSum"),
            *("ReduceLogSum", "ReduceLogSumExp", "ReduceMax", "ReduceMean", "ReduceMin"),
            *("ReduceProd", "ReduceSumSquare"),
        ),
        (1,),
    ),
    **dict.fromkeys(("Pad", "RotaryEmbedding", "STFT"), (1, 3)),
    **dict.fromkeys(("Col2Im", "DFT", "MaxUnpool"), (1, 2)),
    **dict.fromkeys(("Resize", "Slice"), (3,)),
    "Attention": (6,),
    "ConstantOfShape": (0,),
    "GroupQueryAttention": (9,),
    "RoiAlign": (2,),
}
"""By operator: the inputs for which a value beyond a tensor's dimensions is invalid."""

_CLAMPED_INPUTS = {"Slice": (1, 2, 4), "Trilu": (1,), "NonMaxSuppression": (2,), "Loop": (0,)}
"""By operator: the inputs for which any large value is valid. Providers clamp a constant one."""

_COPYING_OPERATORS = {
    *("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Expand", "Tile"),
    *("Concat", "Split", "Slice", "Gather", "GatherElements", "GatherND", "Where", "Pad", "Trilu"),
    *("Compress", "DepthToSpace", "SpaceToDepth", "Cast", "CastLike"),
}
_NONINCREASING_OPERATORS = {
    *("Abs", "Neg", "Sign", "Relu", "Clip", "Min", "Max", "ReduceMin", "ReduceMax", "ReduceMean"),
    *("Mod", "OneHot", "TopK"),
}
_EXACT_INT32_OPERATORS = {
    *_COPYING_OPERATORS,
    *("Add", "Sub", "Mul", "Neg", "Abs", "Min", "Max", "Clip", "CumSum", "ArgMin", "ArgMax"),
    *("BitwiseAnd", "BitwiseOr", "BitwiseXor", "BitwiseNot", "If", "Loop", "Scan"),
}
_INDEX_OUTPUTS = {"Shape": 0, "ArgMax": 0, "ArgMin": 0, "NonZero": 0, "NonMaxSuppression": 0}
_INDEX_OUTPUTS |= {"TopK": 1, "MaxPool": 1}
"""By operator: the output that holds dimensions of its input, or indices into it."""


class IntegerRangeAnalysis:
    """Bounds the integer values of a graph and its subgraphs."""

    def __init__(self, graph: ir.Graph) -> None:
        nodes = list(iter_nodes(graph))
        self._bounds: dict[ir.Value, float] = {}
        self._sizes: set[ir.Value] = set()
        """The values that are computed from shapes and small constants alone."""
        self._indices: set[ir.Value] = set()
        """The values that are used only as indices or sizes."""
        for node in nodes:
            for index, value in enumerate(node.outputs):
                self._bounds[value] = self._compute_bound(node, index)
            if self._computes_sizes(node):
                self._sizes.update(node.outputs)
        for node in reversed(nodes):
            self._indices.update(filter(self._is_used_as_index, node.outputs))

    def find_inexact_value(self, node: ir.Node) -> ir.Value | None:
        """Return an integer operand of `node` that narrowing could change, if there is one."""
        if node.op_type == "Shape":
            return None
        inputs = {
            i: v for i, v in enumerate(node.inputs) if v and not self._is_index_input(node, i)
        }
        operands = [*inputs.values(), *(value for value in node.outputs if value.name)]
        if self._forwards_indices(node):
            operands = [v for i, v in inputs.items() if i in _CLAMPED_INPUTS.get(node.op_type, ())]
        rounds_int32 = _may_round_int32(node)
        for value in operands:
            narrowed = value.dtype in _WIDE_TYPES or (
                rounds_int32 and value.dtype == ir.DataType.INT32
            )
            if narrowed and self._get_bound(value) > MAX_EXACT_INTEGER:
                return value
        return None

    def _get_bound(self, value: ir.Value | None) -> float:
        """Return the greatest possible magnitude of an element of `value`."""
        if value is None:
            return 0
        if value not in self._bounds:
            self._bounds[value] = _compute_initial_bound(value)
        return self._bounds[value]

    def _compute_bound(self, node: ir.Node, output_index: int) -> float:
        dtype = node.outputs[output_index].dtype
        type_bound = _get_type_bound(dtype)
        if node.domain or dtype is None or not dtype.is_integer():
            return type_bound
        if _INDEX_OUTPUTS.get(node.op_type) == output_index:
            sizes = _get_size_bounds(node.inputs[0])
            return math.prod(sizes) if node.op_type == "MaxPool" else max(sizes, default=0)
        bound = self._propagate_bound(node)
        # A negative result wraps around in an unsigned type.
        source = node.inputs[0].dtype if node.inputs and node.inputs[0] else None
        converts_signed = node.op_type in ("Cast", "CastLike") and (
            not source or source.is_signed()
        )
        may_wrap = not dtype.is_signed() and (node.op_type == "Sub" or converts_signed)
        return type_bound if may_wrap else min(bound, type_bound)

    def _propagate_bound(self, node: ir.Node) -> float:
        op_type = node.op_type
        if op_type == "Size":
            return math.prod(_get_size_bounds(node.inputs[0]))
        if op_type == "ConstantOfShape":
            fill = node.attributes.get_tensor("value")
            return 0 if fill is None else _compute_magnitude(fill.numpy())
        bounds = [
            self._get_bound(value)
            for index, value in enumerate(node.inputs)
            if index not in (*_INDEX_INPUTS.get(op_type, ()), *_CLAMPED_INPUTS.get(op_type, ()))
        ]
        if op_type == "Clip" and len(node.inputs) == 3 and all(node.inputs):
            return max(bounds[1:])
        if op_type in _COPYING_OPERATORS or op_type in _NONINCREASING_OPERATORS:
            return max(bounds)
        if op_type in ("Add", "Sub"):
            return sum(bounds)
        if op_type == "Mul":
            return math.prod(bounds) if all(bounds) else 0
        if op_type == "Div":
            return bounds[0]
        if op_type == "Range":
            return max(bounds[:2])
        if op_type in ("ScatterND", "ScatterElements"):
            accumulates = node.attributes.get_string("reduction") in ("add", "mul")
            return math.inf if accumulates else max(bounds)
        if op_type in ("CumSum", "ReduceSum"):
            return bounds[0] and bounds[0] * _count_summands(node)
        return math.inf

    def _computes_sizes(self, node: ir.Node) -> bool:
        if node.op_type in ("Shape", "Size"):
            return True
        if node.op_type in ("If", "Loop", "Scan"):
            return False
        inputs = [v for i, v in enumerate(node.inputs) if v and not self._is_clamped(node, i)]
        return bool(inputs) and all(v in self._sizes or self._is_small_constant(v) for v in inputs)

    def _is_small_constant(self, value: ir.Value) -> bool:
        is_float = value.dtype is not None and value.dtype.is_floating_point()
        is_constant = value.const_value is not None
        return is_constant and (is_float or self._get_bound(value) <= MAX_EXACT_INTEGER)

    def _is_clamped(self, node: ir.Node, index: int) -> bool:
        value = node.inputs[index]
        is_constant = value is not None and value.const_value is not None
        return is_constant and index in _CLAMPED_INPUTS.get(node.op_type, ())

    def _is_index_input(self, node: ir.Node, index: int) -> bool:
        if index in _CLAMPED_INPUTS.get(node.op_type, ()):
            return self._is_clamped(node, index) or node.inputs[index] in self._sizes
        return index in _INDEX_INPUTS.get(node.op_type, ())

    def _forwards_indices(self, node: ir.Node) -> bool:
        """Return whether `node` only copies indices, or adds or multiplies sizes into indices."""
        if not self._indices.issuperset(node.outputs):
            return False
        if node.op_type in ("Add", "Sub", "Mul"):
            return self._sizes.issuperset(node.outputs)
        is_index_type = node.outputs[0].dtype in (ir.DataType.INT32, ir.DataType.INT64)
        return is_index_type and node.op_type in _COPYING_OPERATORS

    def _is_used_as_index(self, value: ir.Value) -> bool:
        return not value.is_graph_output() and all(
            node.op_type == "Shape"
            or self._is_index_input(node, index)
            or (self._forwards_indices(node) and index not in _CLAMPED_INPUTS.get(node.op_type, ()))
            for node, index in value.uses()
        )


def has_dynamic_size_arithmetic(graph: ir.Graph) -> bool:
    """Return whether the analysis of `graph` relies on sizes being at most `MAX_DYNAMIC_SIZE`."""
    return any(
        node.op_type in (*_INDEX_OUTPUTS, "Size")
        and any(value.dtype == ir.DataType.INT64 and value.uses() for value in node.outputs)
        for node in iter_nodes(graph)
    )


def _may_round_int32(node: ir.Node) -> bool:
    """Return whether `node` may compute an integer or Boolean from int32 inputs in float32."""
    if node.domain or node.op_type in _EXACT_INT32_OPERATORS or "Linear" in node.op_type:
        return False  # a quantized operator's int32 bias is scaled and rounded in any case
    has_float_output = any(v.dtype and v.dtype.is_floating_point() for v in node.outputs)
    return not has_float_output and any(v and v.dtype == ir.DataType.INT32 for v in node.inputs)


def _get_type_bound(dtype: ir.DataType | None) -> float:
    if dtype == ir.DataType.BOOL:
        return 1
    return 2**dtype.bitwidth if dtype is not None and dtype.is_integer() else math.inf


def _compute_magnitude(array: Array) -> float:
    return max(abs(int(array.min())), abs(int(array.max()))) if array.size else 0


def _compute_initial_bound(value: ir.Value) -> float:
    """Return the bound of a constant or a graph input."""
    is_wide = value.dtype in (*_WIDE_TYPES, ir.DataType.INT32)
    array = get_constant(value) if is_wide else None
    return _get_type_bound(value.dtype) if array is None else _compute_magnitude(array)


def _get_size_bounds(value: ir.Value | None) -> Sequence[int]:
    if value is None or value.shape is None:
        return [MAX_DYNAMIC_SIZE] * 2
    return [size if isinstance(size, int) else MAX_DYNAMIC_SIZE for size in value.shape]


def _count_summands(node: ir.Node) -> int:
    sizes = _get_size_bounds(node.inputs[0])
    axes = get_constant(node.inputs[1]) if len(node.inputs) > 1 else None
    if axes is None or not axes.size or not (node.inputs[0] and node.inputs[0].shape):
        return math.prod(sizes)
    return math.prod(sizes[axis] for axis in axes.ravel())
