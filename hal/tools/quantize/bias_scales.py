"""Adjusts the weight scales of a QDQ graph, so that each int32 bias is accurate and has headroom.

A bias is quantized with the scale `input_scale * weight_scale`. For a channel with near-zero
weights, ONNX Runtime's quantizer lets the bias reach the int32 limit, where adding the products
overflows. For a channel with all-zero weights it uses a weight scale of 1, which is too coarse.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from hal.descriptors import Array
from hal.graph.builder import create_tensor
from hal.graph.traversal import get_name
from hal.tools.quantize.constants import require_constant_input

_MAX_INTEGER_BIAS = 2**30 * (1 - 2**-20)
"""Half of the int32 range, with a margin for the rounding of scales to float32."""
_FALLBACK_SCALE = 2**-16
"""The weight scale of a layer whose weights are all zero."""


def adjust_bias_scales(graph: ir.Graph, float_biases: Mapping[str, Array]) -> None:
    """Requantize the weights and biases of the layers that `float_biases` lists by node name."""
    layers_by_weights: dict[ir.Value | None, list[tuple[ir.Node, Array]]] = defaultdict(list)
    for node in graph:
        if (bias := float_biases.get(get_name(node))) is not None:
            integer_weights = _get_dequantize_node(node, 1).inputs[0]
            layers_by_weights[integer_weights].append((node, bias))
    for layers in layers_by_weights.values():
        _adjust_tied_layers(layers)


def _adjust_tied_layers(layers: list[tuple[ir.Node, Array]]) -> None:
    """Adjust `layers`, which share their weights. Each is a node and its float bias."""
    weights_node = _get_dequantize_node(layers[0][0], 1)
    weights, old_scales = (require_constant_input(weights_node, index) for index in (0, 1))
    channel_axis = weights_node.attributes.get_int("axis", 1) if old_scales.size > 1 else None
    other_axes = tuple(axis for axis in range(weights.ndim) if axis != channel_axis)
    old_scales, is_nonzero = old_scales.ravel(), np.ravel(weights.any(other_axes))
    # Any scale represents all-zero weights exactly, so use one that gives the bias enough bits.
    zero_channel_scale = old_scales[is_nonzero].max() if is_nonzero.any() else _FALLBACK_SCALE
    scales = np.where(is_nonzero, old_scales, zero_channel_scale)
    for node, bias in layers:
        min_scales = np.abs(bias) / (_get_input_scale(node) * _MAX_INTEGER_BIAS)
        scales = np.maximum(scales, min_scales.max() if channel_axis is None else min_scales)
    scales = scales.astype(np.float32)
    if np.array_equal(scales, old_scales):
        return
    ratios = np.where(is_nonzero, old_scales / scales, 0).reshape(
        () if channel_axis is None else -1
    )
    _overwrite_constants(weights_node, weights * np.expand_dims(ratios, other_axes), scales)
    for node, bias in layers:
        bias_scales = (scales * _get_input_scale(node)).astype(np.float32)
        integer_bias = bias.astype(np.float64) / bias_scales
        _overwrite_constants(_get_dequantize_node(node, 2), integer_bias, bias_scales)


def _get_dequantize_node(layer: ir.Node, input_index: int) -> ir.Node:
    value = layer.inputs[input_index]
    producer = value.producer() if value else None
    assert producer is not None
    return producer


def _get_input_scale(layer: ir.Node) -> float:
    return float(require_constant_input(_get_dequantize_node(layer, 0), 1).item())


def _overwrite_constants(dequantize_node: ir.Node, integers: Array, scales: Array) -> None:
    """Overwrite the data and scales of `dequantize_node`, keeping their types and shapes."""
    for index, array in enumerate((np.rint(integers), scales)):
        value, old_array = (
            dequantize_node.inputs[index],
            require_constant_input(dequantize_node, index),
        )
        assert value is not None
        value.const_value = create_tensor(array.reshape(old_array.shape), old_array.dtype)
        value.const_value.name = value.name
