"""The output shapes of elementwise operators, products, windows and resampling."""

from collections.abc import Callable
from functools import partial
from typing import Any

from hal.graph.symbolic.element_rules import scale_size
from hal.graph.symbolic.guards import UnresolvedError
from hal.graph.symbolic.node import Ratio, SymbolicNode
from hal.ops.sizes import Size, ceil_divide, min_size
from hal.ops.window import read_window_axes

_BROADCASTING_TYPES = (
    "Add And BitShift BitwiseAnd BitwiseOr BitwiseXor Div Equal Greater GreaterOrEqual Less "
    "LessOrEqual Max Mean Min Mod Mul Or Pow StringConcat Sub Sum Where Xor"
)


def _infer_broadcast(node: SymbolicNode) -> list[Size]:
    return node.guards.broadcast_shapes(*node.get_shapes())


def _infer_unidirectional_broadcast(node: SymbolicNode) -> list[Size]:
    shape, *other_shapes = node.get_shapes()
    node.guards.require_equal_shapes(shape, node.guards.broadcast_shapes(shape, *other_shapes))
    return shape


def infer_layer_normalization(node: SymbolicNode) -> list[list[Size]]:
    """Return the shapes of the result, the mean and the inverse standard deviation."""
    shape = _infer_unidirectional_broadcast(node)
    outer_shape = shape[: node.op.attrs["axis"]]
    return [shape, *[outer_shape + [1] * (len(shape) - len(outer_shape))] * 2]


def _infer_channel_normalization(node: SymbolicNode) -> list[Size]:
    shape, *parameter_shapes = node.get_shapes()
    if len(node.op.outputs) > 1:
        raise UnresolvedError("the outputs of training mode have no rule")
    for parameter_shape in parameter_shapes:
        node.guards.require_equal_shapes(shape[1:2] or [1], parameter_shape)
    return shape


def _infer_quantization(node: SymbolicNode) -> list[Size]:
    shape, scale_shape = node.get_shape(), node.get_shape(1)
    if block_size := node.op.attrs.get("block_size"):
        expected_shape, axis = shape.copy(), node.op.attrs["axis"]
        expected_shape[axis] = ceil_divide(shape[axis], block_size)
        node.guards.require_equal_shapes(expected_shape, scale_shape)
    elif scale_shape not in ([], [1]):
        node.guards.require_equal_shapes([shape[node.op.attrs["axis"]]], scale_shape)
    return shape


def _infer_matmul(node: SymbolicNode, right_index: int = 1) -> list[Size]:
    left, right = node.get_shape(), node.get_shape(right_index)
    node.guards.require_equal(left[-1], right[-2:][0])
    batch_shape = node.guards.broadcast_shapes(left[:-2], right[:-2])
    return batch_shape + left[-2:-1] + (right[-1:] if len(right) > 1 else [])


def _infer_gemm(node: SymbolicNode) -> list[Size]:
    left, right, *bias_shapes = node.get_shapes()
    row_count, left_depth = left[::-1] if node.op.attrs["transA"] else left
    right_depth, column_count = right[::-1] if node.op.attrs["transB"] else right
    node.guards.require_equal(left_depth, right_depth)
    shape = [row_count, column_count]
    node.guards.require_equal_shapes(shape, node.guards.broadcast_shapes(shape, *bias_shapes))
    return shape


def infer_recurrent(node: SymbolicNode) -> list[list[Size]]:
    """Return the shapes of the sequence, the hidden state and the cell state."""
    is_batch_first = node.op.attrs.get("layout", 0)
    length, batch, input_size = node.get_shape()
    if is_batch_first:
        length, batch = batch, length
    direction_count, gate_size, hidden_size = node.get_shape(2)
    state_shape = [direction_count, batch, hidden_size]
    sequence_shape = [length, *state_shape]
    if is_batch_first:
        state_shape = [batch, direction_count, hidden_size]
        sequence_shape = [batch, length, direction_count, hidden_size]
    gate_count = {"RNN": 1, "GRU": 3, "LSTM": 4}[node.op.type]
    node.guards.require_equal(gate_size, gate_count * hidden_size)
    node.guards.require_equal(hidden_size, node.op.attrs.get("hidden_size", hidden_size))
    node.guards.require_equal(direction_count, 1 + (node.op.attrs["direction"] == "bidirectional"))
    expected_shapes = {
        1: [direction_count, gate_size, input_size],
        3: [direction_count, 2 * gate_size],
        4: [batch],
        5: state_shape,
        6: state_shape,
        7: [direction_count, 3 * hidden_size],
    }
    for index, shape in expected_shapes.items():
        if node.has_input(index):
            node.guards.require_equal_shapes(shape, node.get_shape(index))
    return [sequence_shape, state_shape, state_shape]


def _infer_grid_sample(node: SymbolicNode) -> list[Size]:
    [batch, channels, *sizes], [grid_batch, *output_sizes, rank] = node.get_shapes()
    node.guards.require_equal_shapes([batch, len(sizes)], [grid_batch, rank])
    return [batch, channels, *output_sizes]


def _infer_einsum(node: SymbolicNode) -> list[Size]:
    input_text, arrow, output_term = node.op.attrs["equation"].replace(" ", "").partition("->")
    sizes: dict[str, Size] = {}
    batch_shape: list[Size] = []
    for term, shape in zip(input_text.split(","), node.get_shapes(), strict=True):
        prefix, _, suffix = term.partition("...")
        batch_end = len(shape) - len(suffix)
        batch_shape = node.guards.broadcast_shapes(batch_shape, shape[len(prefix) : batch_end])
        labeled_sizes = shape[: len(prefix)] + shape[batch_end:]
        for label, size in zip(prefix + suffix, labeled_sizes, strict=True):
            [sizes[label]] = node.guards.broadcast_shapes([sizes.get(label, 1)], [size])
    if not arrow:
        output_term = "..." + "".join(sorted(x for x in sizes if input_text.count(x) == 1))
    prefix, ellipsis, suffix = output_term.partition("...")
    batch_shape = batch_shape if ellipsis else []
    return [sizes[label] for label in prefix] + batch_shape + [sizes[label] for label in suffix]


def _count_windows(node: SymbolicNode, sizes: list[Size], kernel_shape: Any) -> list[Size]:
    attributes, counts = node.op.attrs, []
    _require_static_kernel(kernel_shape)
    for axis, size in zip(read_window_axes(attributes, kernel_shape), sizes, strict=True):
        input_size: Any = size  # `WindowAxis` only adds, multiplies and divides it.
        count: Size
        if attributes["auto_pad"].startswith("SAME"):
            count = ceil_divide(size, axis.stride)
        else:
            node.guards.require_at_most(axis.extent, axis.pad_begin + size + axis.pad_end)
            count = axis.count_windows(input_size, round_up=bool(attributes.get("ceil_mode")))
            if attributes.get("ceil_mode"):  # No window starts in the end padding.
                count = min_size(count, ceil_divide(axis.pad_begin + size, axis.stride))
        node.guards.require_at_most(1, size)
        counts.append(count)
    return counts


def _require_static_kernel(kernel_shape: list[Size]) -> None:
    if not all(isinstance(size, int) for size in kernel_shape):
        raise UnresolvedError(f"the kernel shape {kernel_shape} is not constant")


def _infer_pool(node: SymbolicNode) -> list[Size]:
    batch, channels, *sizes = node.get_shape()
    return [batch, channels, *_count_windows(node, sizes, node.op.attrs["kernel_shape"])]


def _infer_convolution(node: SymbolicNode, weight_index: int = 1) -> list[Size]:
    batch, channels, *sizes = node.get_shape()
    filter_count, group_channels, *kernel_shape = node.get_shape(weight_index)
    node.guards.require_equal(channels, group_channels * node.op.attrs["group"])
    if node.op.type == "Conv" and node.has_input(2):
        node.guards.require_equal_shapes([filter_count], node.get_shape(2))
    return [batch, filter_count, *_count_windows(node, sizes, kernel_shape)]


def _infer_transposed_convolution(node: SymbolicNode) -> list[Size]:
    attributes = node.op.attrs
    batch, channels, *sizes = node.get_shape()
    weight_shape: list[Any] = node.get_shape(1)
    weight_channels, group_filter_count, *kernel_shape = weight_shape
    _require_static_kernel(kernel_shape)
    node.guards.require_equal(channels, weight_channels)
    if attributes.get("output_shape") or attributes["auto_pad"].startswith("SAME"):
        raise UnresolvedError("the padding depends on the input size")
    shape = [batch, group_filter_count * attributes["group"]]
    if node.has_input(2):
        node.guards.require_equal_shapes(shape[1:], node.get_shape(2))
    for axis, size in zip(read_window_axes(attributes, kernel_shape), sizes, strict=True):
        input_size: Any = size
        shape.append(axis.compute_transposed_output_size(input_size))
        node.guards.require_at_most(1, size)
        node.guards.require_at_most(1, shape[-1])
    return shape


def _infer_resize(node: SymbolicNode) -> list[Size]:
    shape, attributes = node.get_shape(), node.op.attrs
    axes = attributes.get("axes") or range(len(shape))
    if node.has_input(3) and node.get_shape(3) != [0]:
        if attributes.get("keep_aspect_ratio_policy", "stretch") != "stretch":
            raise UnresolvedError("a size that keeps the aspect ratio depends on rounding")
        sizes = node.get_list(3)
    elif attributes.get("coordinate_transformation_mode") == "tf_crop_and_resize":
        raise UnresolvedError("engines disagree about the output size of a crop with scales")
    else:
        scales: list[Ratio] = node.get_list(1 if node.op.opset < 11 else 2)
        pairs = zip(axes, scales, strict=True)
        sizes = [scale_size(node.guards, shape[axis], scale) for axis, scale in pairs]
    for axis, size in zip(axes, sizes, strict=True):
        if shape[axis] != size:
            node.guards.require_at_most(1, shape[axis])
        shape[axis] = size
    return shape


COMPUTE_RULES: dict[str, Callable[[SymbolicNode], list[Size]]] = {
    **dict.fromkeys(_BROADCASTING_TYPES.split(), _infer_broadcast),
    **dict.fromkeys(["AveragePool", "LpPool", "MaxPool"], _infer_pool),
    **dict.fromkeys(["BatchNormalization", "InstanceNormalization"], _infer_channel_normalization),
    **dict.fromkeys(["Conv", "ConvInteger"], _infer_convolution),
    **dict.fromkeys(["DequantizeLinear", "QuantizeLinear"], _infer_quantization),
    **dict.fromkeys(["MatMul", "MatMulInteger"], _infer_matmul),
    **dict.fromkeys(["PRelu", "RMSNormalization"], _infer_unidirectional_broadcast),
    **dict.fromkeys(["Resize", "Upsample"], _infer_resize),
    "ConvTranspose": _infer_transposed_convolution,
    "Einsum": _infer_einsum,
    "Gemm": _infer_gemm,
    "GridSample": _infer_grid_sample,
    "QLinearConv": partial(_infer_convolution, weight_index=3),
    "QLinearMatMul": partial(_infer_matmul, right_index=3),
}
"""Each rule returns the shape of all outputs."""
