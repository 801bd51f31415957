"""Channel equalization: rescales outlier channels without changing the float result.

With one scale for the tensor, outliers would leave the other channels one or two quantization
steps. Weights have a scale for each channel, so they can absorb the inverse factors.
"""

from __future__ import annotations

from collections.abc import Collection

import numpy as np
import onnx_ir as ir

from hal.descriptors import Array
from hal.graph.passes.dead_code_elimination import remove_unused_nodes
from hal.graph.traversal import get_name
from hal.graph.value_info import is_standard_op
from hal.tools.quantize.constants import require_constant_input, set_constant_input
from hal.tools.quantize.histogram import Histograms
from hal.tools.quantize.layers import (
    get_activation_channel_axis,
    get_fused_activation,
    get_operands,
    get_weight_channel_axis,
    is_conv_or_gemm,
    is_dense,
)

_OUTLIER_PERCENTILE = 75  # of the channels' maximum magnitudes
_MIN_FACTOR_FOR_MUL = 1.5
"""A smaller equalization factor does not justify an additional Mul node."""


def equalize_channels(graph: ir.Graph, nodes: Collection[ir.Node], histograms: Histograms) -> None:
    """Equalize the inputs and outputs of the layers among `nodes`, modifying `graph`.

    Between two convolutions, the weights absorb both the factors and their inverses. Between a
    layer and a float node, a new float Mul applies one of the two.
    """
    quantized_nodes = set(nodes)
    layers = [node for node in nodes if is_dense(node) or is_conv_or_gemm(node)]
    for node in filter(_is_convolution, layers):
        _equalize_between_convolutions(node, histograms)
    for value in dict.fromkeys(get_operands(node)[0] for node in layers):
        producer = value.producer()
        consumers = [node for node in value.consumers() if node in quantized_nodes]
        if (
            producer
            and producer not in quantized_nodes
            and set(layers).issuperset(consumers)
            and len(set(map(get_activation_channel_axis, consumers))) == 1
        ):
            _equalize_input(graph, value, consumers, histograms)
    for node in layers:
        output = node.outputs[0]
        if quantized_nodes.isdisjoint(output.consumers()) and not output.is_graph_output():
            _equalize_output(graph, node, histograms)
    remove_unused_nodes(graph)


def _is_convolution(node: ir.Node) -> bool:
    return is_standard_op(node, "Conv") and is_conv_or_gemm(node)


def _compute_outlier_factors(value: ir.Value, layer: ir.Node, histograms: Histograms) -> Array:
    """Return the factor by which each channel exceeds `_OUTLIER_PERCENTILE`, at least 1."""
    channels = histograms[get_name(value)].channels[get_activation_channel_axis(layer)]
    magnitudes = channels.max_magnitudes
    limit = np.percentile(magnitudes, _OUTLIER_PERCENTILE) if np.isfinite(magnitudes).all() else 0
    factors: Array = np.maximum(1, magnitudes / limit) if limit else np.ones_like(magnitudes)
    return factors


def _equalize_between_convolutions(node: ir.Node, histograms: Histograms) -> None:
    activation = get_fused_activation(node)
    # Relu(a * x) = a * Relu(x) for a > 0, so the factors pass through a Relu.
    value = (activation if activation and is_standard_op(activation, "Relu") else node).outputs[0]
    consumers = value.consumers()
    if value.is_graph_output() or not all(
        _is_convolution(consumer) and consumer.graph is node.graph for consumer in consumers
    ):
        return
    factors = _compute_outlier_factors(value, node, histograms)
    if any(require_constant_input(conv, 1).shape[1] > 1 for conv in consumers):  # not depthwise
        factors = np.sqrt(factors)
    _divide_output_channels(node, factors)
    for consumer in consumers:
        _multiply_input_channels(consumer, factors)


def _equalize_input(
    graph: ir.Graph, value: ir.Value, consumers: list[ir.Node], histograms: Histograms
) -> None:
    # The square root splits the imbalance evenly between the activation and the weights.
    factors = np.sqrt(_compute_outlier_factors(value, consumers[0], histograms))
    if factors.max() >= _MIN_FACTOR_FOR_MUL:
        equalized = _insert_channel_mul(graph, value, 1 / factors, consumers[0], "equalized")
        for node in consumers:
            node.replace_input_with(0, equalized)
            _multiply_input_channels(node, factors)


def _equalize_output(graph: ir.Graph, node: ir.Node, histograms: Histograms) -> None:
    output = node.outputs[0]
    factors, uses = _compute_outlier_factors(output, node, histograms), list(output.uses())
    if factors.max() >= _MIN_FACTOR_FOR_MUL:
        _divide_output_channels(node, factors)
        restored = _insert_channel_mul(graph, output, factors, node, "restored")
        for consumer, index in uses:
            consumer.replace_input_with(index, restored)


def _multiply_input_channels(node: ir.Node, factors: Array) -> None:
    """Multiply the weights of each input channel of `node` by its factor."""
    axis, group_count = get_weight_channel_axis(node), node.attributes.get_int("group", 1)
    weights = np.moveaxis(require_constant_input(node, 1), axis, 0)
    grouped = weights.reshape(group_count, len(weights) // group_count, weights.shape[1], -1)
    weights = (grouped * factors.reshape(group_count, 1, -1, 1)).reshape(weights.shape)
    set_constant_input(node, 1, np.moveaxis(weights, 0, axis))


def _divide_output_channels(node: ir.Node, factors: Array) -> None:
    """Divide the weights and the bias of each output channel of `node` by its factor."""
    weights = require_constant_input(node, 1)
    other_axes = [axis for axis in range(weights.ndim) if axis != get_weight_channel_axis(node)]
    set_constant_input(node, 1, weights / np.expand_dims(factors, other_axes))
    if len(node.inputs) > 2:
        set_constant_input(node, 2, require_constant_input(node, 2) / factors)


def _insert_channel_mul(
    graph: ir.Graph, value: ir.Value, factors: Array, layer: ir.Node, suffix: str
) -> ir.Value:
    """Insert a Mul of `value`, the input or output of `layer`, by per-channel `factors`."""
    product = ir.Value(name=f"{value.name}::{suffix}", type=value.type, shape=value.shape)
    mul = ir.node("Mul", [value], outputs=[product], name=product.name)
    producer = value.producer()
    assert producer is not None
    graph.insert_after(producer, mul)
    spatial_rank = require_constant_input(layer, 1).ndim - 2
    set_constant_input(mul, 1, factors.reshape(-1, *[1] * spatial_rank))
    return product
