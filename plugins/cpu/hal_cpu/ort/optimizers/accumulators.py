"""Keeps the int32 sums of a fused Conv or Gemm from overflowing.

Quantizers give a channel whose weights are almost zero a tiny scale, and so a bias at the limit of
int32. The integer kernel adds the products to that bias, and the sum wraps around.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from hal.plugin import Array
from hal_cpu.ort.graph_editor import GraphEditor
from hal_cpu.ort.optimizers.matching import resolve_constant, skip_copies
from hal_cpu.ort.optimizers.qdq_parameters import read_parameters, read_per_tensor_parameters

_SAFE_BIAS = 2**30
"""8-bit products reach the rest of the range only in extreme rows of over 16,000 terms."""
_MAX_RESCALING_ERROR = 1 / 64
"""As a fraction of the output's quantization step."""


@dataclass(frozen=True)
class _Layer:
    """The integers of a layer. `rows` has each output channel's weights less their zero point."""

    weight_node: Any
    bias_node: Any
    channel_axis: int
    rows: Array
    bias: Array
    input_range: tuple[int, int]

    def find_overflowing_channels(self) -> Array:
        """Return a mask of the channels whose sum some input takes out of the range of int32."""
        lowest, highest = self.input_range
        positive, negative = self.rows.clip(0, None).sum(1), self.rows.clip(None, 0).sum(1)
        is_above: Array = self.bias + positive * highest + negative * lowest >= 2**31
        is_below: Array = self.bias + positive * lowest + negative * highest < -(2**31)
        return is_above | is_below


def _has_large_bias(bias_node: Any) -> bool:
    bias = resolve_constant(bias_node.inputs[0])
    return bias is not None and np.abs(bias.astype(np.int64)).max(initial=0) > _SAFE_BIAS


def _read_layer(product: Any) -> _Layer | None:
    """Return the layer if it has a large bias, and three direct DequantizeLinear inputs."""
    nodes: list[Any] = [x and skip_copies(x).producer() for x in product.inputs]
    if len(nodes) != 3 or not all(node and node.op_type == "DequantizeLinear" for node in nodes):
        return None
    if not _has_large_bias(nodes[2]):
        return None
    inputs, parameters = read_per_tensor_parameters(nodes[0]), read_parameters(nodes[1])
    weights, bias = (resolve_constant(node.inputs[0]) for node in nodes[1:])
    if not (inputs and inputs.dtype and parameters) or weights is None or bias is None:
        return None
    axis = 0 if product.op_type == "Conv" or product.attributes.get_int("transB", 0) else 1
    is_per_channel = parameters.scales.size > 1 and parameters.axis % weights.ndim == axis
    if not (is_per_channel or parameters.scales.size == 1) or bias.shape != (weights.shape[axis],):
        return None
    rows = np.moveaxis(weights, axis, 0).reshape(len(bias), -1).astype(np.int64)
    rows -= parameters.zero_points.astype(np.int64).reshape(-1, 1)
    limits, zero_point = np.iinfo(inputs.dtype.numpy()), int(inputs.zero_points.item())
    lowest, highest = limits.min - zero_point, limits.max - zero_point
    return _Layer(nodes[1], nodes[2], axis, rows, bias.astype(np.int64), (lowest, highest))


def may_overflow(product: Any, bias_node: Any) -> bool:
    """Return whether the sums of `product` plus the integers of `bias_node` may exceed int32."""
    if not _has_large_bias(bias_node):
        return False
    layer = _read_layer(product)
    return layer is None or bool(layer.find_overflowing_channels().any())


def rescale_overflowing_channels(editor: GraphEditor, product: Any, output_scale: float) -> None:
    """Halve the integers and double the scales of those channels, if the error is negligible."""
    layer = _read_layer(product)
    if layer is None or not (mask := layer.find_overflowing_channels()).any():
        return
    weights, bias = read_parameters(layer.weight_node), read_parameters(layer.bias_node)
    if weights is None or bias is None or bias.zero_points.any():
        return
    factors = 1 + mask
    errors = (layer.rows % factors[:, None]).sum(1) * max(map(abs, layer.input_range)) + mask
    if (errors * bias.scales).max() > _MAX_RESCALING_ERROR * output_scale:
        return
    stored: Any = resolve_constant(layer.weight_node.inputs[0])
    zero_points = np.broadcast_to(weights.zero_points, mask.shape).astype(stored.dtype)
    rows = layer.rows // factors[:, None] + zero_points.astype(np.int64)[:, None]
    channels_first = rows.reshape(np.moveaxis(stored, layer.channel_axis, 0).shape)
    integers = np.moveaxis(channels_first, 0, layer.channel_axis).astype(stored.dtype)
    multipliers = factors.astype(np.float32)
    for input_index, axis, arrays in (
        (1, layer.channel_axis, (integers, weights.scales * multipliers, zero_points)),
        (2, 0, ((layer.bias // factors).astype(np.int32), bias.scales * multipliers)),
    ):
        constants = [editor.constant(array) for array in arrays]
        value = editor.insert_typed(
            product, "DequantizeLinear", constants, ir.DataType.FLOAT, axis=axis
        )
        value.shape = constants[0].shape
        product.replace_input_with(input_index, value)
