"""Preconditions of the optimizers that move, add or remove quantization nodes."""

from typing import Any

import numpy as np
import onnx_ir as ir

from hal_cpu.ort.optimizers.graph_index import GraphIndex
from hal_cpu.ort.optimizers.layout import TRANSPOSE_OPTIMIZERS
from hal_cpu.ort.optimizers.matching import get_input, resolve_constant
from hal_cpu.ort.optimizers.precondition import Precondition
from hal_cpu.ort.optimizers.qdq_groups import (
    PRODUCT_OPS,
    PROPAGATING_OPS,
    SKIPPED_OPS,
    find_dequantizers,
    find_quantizers,
    find_unfusible_inputs,
    read_weight_parameters,
)
from hal_cpu.ort.optimizers.qdq_parameters import BYTE_TYPES, read_per_tensor_parameters

_MIN_CLIP_SCALE = 2.0**-22
"""Clip bounds are compared with an absolute tolerance of 2 ** -23, which must be under a step."""
_MAX_BIAS_STEP = 1 / 8
"""The coarsest step to which a float bias may be rounded, as a fraction of the output's step."""


def _has_fusible_consumers(index: GraphIndex, dequantizer: Any) -> bool:
    """Return whether no consumer of `dequantizer` has an input that prevents QDQ fusion.

    This holds for every node after `isolate_unfusible_groups`.
    """
    values = [dequantizer.outputs[0]]
    values += [
        n.outputs[0] for n, _ in index.find_uses(values[0], *SKIPPED_OPS, skipped=SKIPPED_OPS)
    ]
    return not any(find_unfusible_inputs(index, node) for y in values for node in y.consumers())


def _find_propagation_path(index: GraphIndex, node: Any) -> list[Any]:
    """Return the nodes across which a QuantizeLinear or DequantizeLinear may be copied."""
    if node.op_type == "QuantizeLinear":
        return index.find_producers(node.inputs[0], *SKIPPED_OPS, skipped=SKIPPED_OPS)
    uses = index.find_uses(node.outputs[0], *SKIPPED_OPS, skipped=SKIPPED_OPS)
    return [consumer for consumer, _ in uses]


def _is_propagatable(index: GraphIndex, node: Any) -> bool:
    """Return whether the QDQ `node` can be copied across the adjacent data movement nodes.

    The copies take their type from the zero point, and cannot feed a subgraph. They commute with
    MaxPool only for a positive scale, and not with its indices.
    """
    path = _find_propagation_path(index, node)
    scales = resolve_constant(node.inputs[1])
    if PROPAGATING_OPS.isdisjoint(each.op_type for each in path):
        return True
    if not index.is_foldable(node.inputs[1]) or (scales is not None and scales.size > 1):
        return not node.attributes.get_int("block_size", 0)
    if (parameters := read_per_tensor_parameters(node)) is None:
        return False
    values = [value for each in path for value in (each.inputs[0], each.outputs[0])]
    return (
        (get_input(node, 2) is not None or parameters.dtype == ir.DataType.UINT8)
        and all(len(each.outputs) == 1 for each in path)
        and not any(map(_is_captured, values))
    )


def _is_captured(value: Any) -> bool:
    """Return whether a subgraph reads `value` from its enclosing scope."""
    return any(consumer.graph is not value.graph for consumer in value.consumers())


def _has_private_input(index: GraphIndex, quantizer: Any) -> bool:
    """Return whether no graph output or subgraph reads a value that `quantizer` can move above.

    Moving `quantizer` back across a Transpose would round the value for those readers too.
    """
    for node in _find_propagation_path(index, quantizer):
        copies = index.find_uses(node.inputs[0], "Cast", "Dropout", "Identity")
        values = node.inputs[0], *(copy.outputs[0] for copy, _ in copies)
        if any(value.is_graph_output() or _is_captured(value) for value in values):
            return False
    return True


def _has_explicit_permutation(index: GraphIndex, transpose: Any) -> bool:
    """Return whether `transpose` has `perm`, or does not follow a DequantizeLinear.

    ONNX Runtime 1.24 aborts on a Transpose without `perm` after a DequantizeLinear.
    """
    return "perm" in transpose.attributes or not find_dequantizers(index, transpose.inputs[0])


def _can_absorb_activation(index: GraphIndex, quantizer: Any) -> bool:
    """Return whether a Relu or Clip before `quantizer` can be removed.

    Saturation replaces a Relu or Clip only for 8-bit or 16-bit integers of positive scale.
    """
    if not index.find_producers(quantizer.inputs[0], "Clip", "Relu", skipped=SKIPPED_OPS):
        return True
    parameters = read_per_tensor_parameters(quantizer)
    if parameters is None or parameters.scale < _MIN_CLIP_SCALE:
        return False
    return get_input(quantizer, 2) is not None or parameters.dtype == ir.DataType.UINT8


def _has_quantizable_bias(index: GraphIndex, product: Any) -> bool:
    """Return whether WeightBiasQuantization is accurate for `product`.

    Only a float bias of an 8-bit product may be rounded, and only to a fine int32 step. That gives
    the product an integer kernel. The optimizer would round float weights too.
    """
    dequantizers = find_dequantizers(index, product.inputs[0])
    if not dequantizers:
        return True
    if not find_dequantizers(index, product.inputs[1]):
        return not index.is_foldable(product.inputs[1])
    pairs = [(product, get_input(product, 2))]
    if product.op_type == "MatMul":
        pairs = [(add, add.inputs[1 - i]) for add, i in index.find_uses(product.outputs[0], "Add")]
    activations, weights = read_per_tensor_parameters(dequantizers[0]), None
    for node, bias in pairs:
        if bias is None or find_dequantizers(index, bias) or not index.is_foldable(bias):
            continue
        weights, array = read_weight_parameters(product), resolve_constant(bias)
        outputs = [read_per_tensor_parameters(each) for each in find_quantizers(index, node)]
        if not (activations and weights and outputs) or array is None:
            return False
        steps = activations.scale * weights.scales
        if activations.dtype not in BYTE_TYPES or steps.size not in (1, array.size):
            return False
        if not np.all(np.abs(array.ravel()) < 2**30 * steps):
            return False
        if not all(each and steps.max() <= _MAX_BIAS_STEP * each.scale for each in outputs):
            return False
    return True


_QDQ_OPS = "DequantizeLinear", "QuantizeLinear"
PRECONDITIONS = (
    Precondition(
        ("QDQFinalCleanupTransformer", "QDQSelectorActionTransformer"),
        ("DequantizeLinear",),
        _has_fusible_consumers,
    ),
    Precondition(("QDQPropagationTransformer", *TRANSPOSE_OPTIMIZERS), _QDQ_OPS, _is_propagatable),
    Precondition(TRANSPOSE_OPTIMIZERS, ("QuantizeLinear",), _has_private_input),
    Precondition(
        (*TRANSPOSE_OPTIMIZERS, "NhwcTransformer"), ("Transpose",), _has_explicit_permutation
    ),
    Precondition(
        ("ClipQuantRewrite", "ReluQuantRewrite"), ("QuantizeLinear",), _can_absorb_activation
    ),
    Precondition(
        ("WeightBiasQuantization",), (*PRODUCT_OPS, "ConvTranspose"), _has_quantizable_bias
    ),
)
