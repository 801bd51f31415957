"""Weight rounding and bias correction that make the rounding errors cancel on real inputs."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from hal.descriptors import Array
from hal.tools.quantize.constants import require_constant_input
from hal.tools.quantize.layers import get_weight_channel_axis

_MAX_MAGNITUDE_BY_BITS = {7: 64, 8: 127}  # the same limits as ONNX Runtime's quantizer


def compute_weight_scales(weights: Array, weight_bits: int) -> Array:
    """Return the symmetric scale of each output channel, which is axis 0 of `weights`."""
    other_axes = tuple(range(1, weights.ndim))
    magnitudes = np.maximum(weights.max(other_axes), -weights.min(other_axes))
    scales: Array = magnitudes / np.float32(_MAX_MAGNITUDE_BY_BITS[weight_bits])
    scales[scales < np.finfo(np.float32).tiny] = 1
    return scales


def round_weights_and_correct_bias(
    node: ir.Node, input_means: Array, weight_bits: int
) -> tuple[Array, Array]:
    """Return the float weights of a Conv or Gemm, rounded to the quantization grid, and its bias.

    The bias cancels the mean output shift that rounding causes for the per-channel `input_means`.
    After a Relu the means are far from zero, so this shift is a large part of the error.
    """
    weights, bias = require_constant_input(node, 1), require_constant_input(node, 2)
    axis = get_weight_channel_axis(node)
    weights = np.moveaxis(weights, axis, 0)
    kernels = weights.reshape(*weights.shape[:2], -1)
    scales = compute_weight_scales(kernels, weight_bits)[:, None, None]
    rounded = _round_preserving_sum(kernels / scales) * scales
    group_count = node.attributes.get_int("group", 1)
    kernel_errors = (rounded - kernels).sum(2).reshape(group_count, -1, kernels.shape[1])
    output_shift = kernel_errors @ input_means.reshape(group_count, -1, 1)
    return np.moveaxis(rounded.reshape(weights.shape), 0, axis), bias - output_shift.ravel()


def _round_preserving_sum(values: Array) -> Array:
    """Round `values` to integers whose errors sum to at most 0.5 in magnitude along the last axis.

    Adjacent pixels are correlated, so the output error depends mainly on the sum of a kernel's
    errors. The values nearest to a tie are rounded in the other direction until that sum cancels.
    """
    rounded: Array = np.rint(values)
    if values.shape[-1] == 1:
        return rounded
    error = rounded - values
    excess = np.rint(error.sum(-1, keepdims=True))
    rank = np.argsort(np.argsort(-np.sign(excess) * error))
    return np.where(rank < np.abs(excess), rounded - np.sign(excess), rounded)
