"""Decides which groups of DequantizeLinear, operator and QuantizeLinear may be fused.

ONNX Runtime selects an integer kernel by operator and element type, and assumes the rest: positive
scales, the axis of per-channel scales, the scale of the bias. One transformer does this for the
whole graph, so a group that violates an assumption gets a barrier and the other groups stay fast.
"""

import math
from typing import Any

import numpy as np
import onnx_ir as ir

from hal_cpu.ort.optimizers.accumulators import may_overflow
from hal_cpu.ort.optimizers.graph_index import REMOVABLE_OPS, GraphIndex
from hal_cpu.ort.optimizers.matching import (
    get_input,
    get_rank,
    get_size,
    has_empty_axis,
    skip_copies,
)
from hal_cpu.ort.optimizers.qdq_parameters import (
    BYTE_TYPES,
    QuantizationParameters,
    read_parameters,
    read_per_tensor_parameters,
)

PROPAGATING_OPS = frozenset(
    {"Flatten", "MaxPool", "Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze"}
)
"""Optimizers copy a QuantizeLinear or DequantizeLinear to the other side of these."""
SKIPPED_OPS = PROPAGATING_OPS | REMOVABLE_OPS
PRODUCT_OPS = "Conv", "Gemm", "MatMul"

_IGNORED_OPS = "Cast", "Identity", "Loop", "Scan", "Shape", "Size", "Sum"
_SELECTING_OPS = SKIPPED_OPS | {
    *("Clip", "DepthToSpace", "Gather", "GatherElements", "QuantizeLinear", "ReduceMax"),
    *("ReduceMin", "Relu", "SpaceToDepth", "Split", "Tile"),
}
"""Operators that give the same result on the integers, if the scale is positive."""
_GAIN_RANGES = {
    **dict.fromkeys(("Add", "Mul"), (0, 2**14)),
    **dict.fromkeys(("AveragePool", "GlobalAveragePool"), (2**-8, 2**8)),
    **dict.fromkeys(("Concat", "LeakyRelu", "Sigmoid"), (0, math.inf)),
}
"""Operators with an integer kernel, and the ratios of input scale to output scale that it supports.
Outside them its rounding to int32 overflows, or it refuses to run."""
_BIAS_SCALE_TOLERANCE = 1e-4
_SOFTMAX_STEP_TOLERANCE = 1e-3


def find_dequantizers(index: GraphIndex, value: Any) -> list[Any]:
    """Return the DequantizeLinear nodes that optimizers may make the producer of `value`."""
    if value is None or (value.dtype is not None and not value.dtype.is_floating_point()):
        return []
    return index.find_producers(value, "DequantizeLinear", skipped=SKIPPED_OPS)


def find_quantizers(index: GraphIndex, node: Any) -> list[Any]:
    """Return the QuantizeLinear nodes that optimizers may make a consumer of `node`."""
    skipped = SKIPPED_OPS | {"Clip", "Relu"}
    uses = (index.find_uses(y, "QuantizeLinear", skipped=skipped) for y in node.outputs)
    return [quantizer for each in uses for quantizer, i in each if i == 0]


def find_unfusible_inputs(index: GraphIndex, node: Any) -> list[int]:
    """Return the indices of the dequantized inputs of `node` that need a barrier."""
    if node.domain or node.op_type in _IGNORED_OPS:
        return []
    dequantizers = [find_dequantizers(index, value) for value in node.inputs]
    indices = [i for i, nodes in enumerate(dequantizers) if nodes]
    if not indices:
        return []
    if node.op_type in PRODUCT_OPS:
        if _is_fusible_product(index, node):
            return []
        return [i for i in indices if i == 0 or (i == 1 and not _is_weight_only_operand(node))]
    if node.op_type == "Add" and index.has_ancestors(node, "MatMul"):
        return []  # the check of the MatMul covers its bias
    return [] if _is_fusible_operator(index, node, dequantizers) else indices[:1]


def _is_fusible_operator(index: GraphIndex, node: Any, dequantizers: list[list[Any]]) -> bool:
    op_type, quantizers = node.op_type, find_quantizers(index, node)
    if op_type == "QuantizeLinear":
        quantizers = [node]
    if not quantizers and op_type not in (*PROPAGATING_OPS, "ArgMax", "ArgMin"):
        return True
    if op_type == "Transpose" and index.is_foldable(node.inputs[0]) and not quantizers:
        weights = [read_parameters(dequantizer) for dequantizer in dequantizers[0]]
        if all(each and each.scales.size > 1 for each in weights):
            return True
    if op_type in _GAIN_RANGES and not all(dequantizers):
        return True
    if op_type == "Where":
        return False
    operands = dequantizers if op_type in _GAIN_RANGES else dequantizers[:1]
    inputs: list[Any] = [read_per_tensor_parameters(each) for nodes in operands for each in nodes]
    outputs: list[Any] = [read_per_tensor_parameters(each) for each in quantizers]
    if not all(inputs) or not all(outputs) or has_empty_axis(node):
        return False
    if op_type == "Softmax":
        return all(_is_fusible_softmax(node, each) for each in outputs)
    if op_type in _GAIN_RANGES:
        lower, upper = _GAIN_RANGES[op_type]
        scale = (math.prod if op_type == "Mul" else max)(each.scale for each in inputs)
        return all(lower <= scale / each.scale < upper for each in outputs)
    if op_type in (*_SELECTING_OPS, "Pad") or _is_nearest_resize(node):
        return True  # Pad is frequent, and is never run on the integers
    # With equal parameters on both sides, ONNX Runtime may run the operator on the integers.
    return all(before.scale != after.scale for before in inputs for after in outputs)


def _is_fusible_softmax(softmax: Any, output: QuantizationParameters) -> bool:
    """Return whether the integer Softmax kernel is accurate for these `output` parameters.

    The integer kernel truncates `1 / scale`, and clamps its result as uint8. Its exponentials have
    a headroom of `exp(5)` per element, which `1 / scale` must not exceed.
    """
    x, inverse_scale = softmax.inputs[0], float(np.float32(1) / np.float32(output.scale))
    axis = softmax.attributes.get_int("axis", -1)
    size = get_size(x, axis if axis < 0 else axis - (get_rank(x) or 0))
    return (
        output.dtype == ir.DataType.UINT8
        and inverse_scale % 1 < _SOFTMAX_STEP_TOLERANCE
        and inverse_scale < math.exp(5) * (size or 1)
    )


def _is_nearest_resize(node: Any) -> bool:
    return bool(
        node.op_type == "Resize"
        and node.attributes.get_string("mode", "nearest") == "nearest"
        and node.attributes.get_string("coordinate_transformation_mode") != "tf_crop_and_resize"
    )


def _is_weight_only_operand(product: Any) -> bool:
    """Return whether input 1 may stay next to a product whose input 0 is float.

    The only fusion is then MatMulNBits, which takes a matrix scaled in blocks or per column, with
    scales of either sign, and at most a plain bias.
    """
    if product.op_type == "Conv":
        return True
    node, attributes = skip_copies(product.inputs[1]).producer(), product.attributes
    if node.op_type != "DequantizeLinear" or get_rank(node.inputs[0]) != 2:
        return False
    if attributes.get_int("transA", 0) or not _has_unit_factors(product):
        return False
    column_axis, bias = 1 - attributes.get_int("transB", 0), get_input(product, 2)
    if bias is not None and bias.shape != [node.inputs[0].shape[column_axis]]:
        return False
    is_blocked = node.attributes.get_int("block_size", 0) > 0
    is_along_columns = node.attributes.get_int("axis", 1) % 2 == column_axis
    return bool(is_blocked != is_along_columns)


def _has_unit_factors(product: Any) -> bool:
    return all(product.attributes.get_float(name, 1) == 1 for name in ("alpha", "beta"))


def _is_fusible_product(index: GraphIndex, node: Any) -> bool:
    """Return whether the QDQ group of the Conv, Gemm or MatMul `node` fits an integer kernel.

    Activations need one scale, weights one per output channel, and the bias their product.
    """
    activation_nodes, weight_nodes = (find_dequantizers(index, x) for x in node.inputs[:2])
    if not weight_nodes:
        return True  # WeightBiasQuantization has its own precondition
    weights = read_weight_parameters(node)
    if weights is None or has_empty_axis(node):
        return False
    if not activation_nodes:
        return True
    activations = read_per_tensor_parameters(activation_nodes[0])
    if activations is None or len(activation_nodes) > 1:
        return False
    if node.op_type == "Conv" and np.ptp(weights.zero_points.astype(np.int32)):
        return False
    biases, last_nodes = [get_input(node, 2)], [node]
    if node.op_type == "MatMul":  # MatMulAddFusion makes a Gemm of it
        uses = index.find_uses(node.outputs[0], "Add")
        biases = [add.inputs[1 - i] for add, i in uses]
        last_nodes += [add for add, _ in uses]
    elif biases[0] and not _has_unit_factors(node):
        return False
    quantizers = [each for last in last_nodes for each in find_quantizers(index, last)]
    return all(map(read_per_tensor_parameters, quantizers)) and all(
        _is_accumulator_bias(node, dequantizer, activations.scale * weights.scales.astype(float))
        for bias in biases
        for dequantizer in find_dequantizers(index, bias)
    )


def read_weight_parameters(product: Any) -> QuantizationParameters | None:
    """Return the parameters of input 1, if they are per tensor or per output channel."""
    value = skip_copies(product.inputs[1])
    rank, permutation = get_rank(value), None
    if (node := value.producer()) and node.op_type == "Transpose" and rank:
        permutation = node.attributes.get_ints("perm") or range(rank)[::-1]
        node = skip_copies(node.inputs[0]).producer()
    is_direct = node is not None and node.op_type == "DequantizeLinear"
    while node is not None and node.op_type in SKIPPED_OPS:
        node = node.inputs[0].producer()
    if node is None or node.op_type != "DequantizeLinear":
        return None
    parameters = read_parameters(node)
    if parameters is None or parameters.is_per_tensor:
        return parameters
    if not is_direct or not rank or (product.op_type != "Conv" and rank != 2):
        return None
    if parameters.dtype not in (*BYTE_TYPES, ir.DataType.INT4, ir.DataType.UINT4):
        return None
    axis = 0 if product.op_type == "Conv" or product.attributes.get_int("transB", 0) else 1
    is_per_channel = parameters.axis % rank == (permutation[axis] if permutation else axis)
    return parameters if is_per_channel or parameters.scales.size == 1 else None


def _is_accumulator_bias(product: Any, dequantizer: Any, scales: Any) -> bool:
    """Return whether a fused kernel may add the integers of a bias to its int32 sums."""
    if dequantizer.inputs[0].dtype not in (None, ir.DataType.INT32):
        return True  # no kernel takes it
    bias = read_parameters(dequantizer)
    if bias is None or bias.zero_points.any() or may_overflow(product, dequantizer):
        return False
    if bias.scales.size > 1 and get_rank(dequantizer.inputs[0]) != 1:
        return False
    return (1 in (bias.scales.size, scales.size) or bias.scales.size == scales.size) and bool(
        (np.abs(bias.scales - scales) <= _BIAS_SCALE_TOLERANCE * scales).all()
    )
