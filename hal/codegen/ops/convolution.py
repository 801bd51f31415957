"""Convolutions of any rank. They read any layout, and write channels last."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise

import numpy as np

from hal.codegen.builder import Builder, get_accumulator_dtype
from hal.codegen.expressions import Opcode
from hal.codegen.kernels.stencil import Stencil
from hal.codegen.kernels.window import Window
from hal.codegen.ops.elementwise import cast_tensor
from hal.codegen.ops.linear import compute_product
from hal.codegen.ops.movement import align_to_axis, merge_axes
from hal.codegen.ops.node import Node, register_lowering
from hal.codegen.symbolic import estimate_size, require_static
from hal.codegen.views import View
from hal.ops.sizes import Size, ceil_divide, min_size
from hal.plugin import Array, WindowAxis, resolve_transposed_window_axes, resolve_window_axes


def resolve_axes(node: Node, kernel_shape: Sequence[Size]) -> list[WindowAxis]:
    """Return the geometry of a convolution, a transposed convolution or a pool.

    On a dynamic axis, SAME padding is that of a typical size. `create_window` has the exact one.
    """
    sizes, is_transposed = node.x.shape[2:], node.type == "ConvTranspose"
    if node.attrs.get("output_shape"):
        require_static(sizes, "the input size of a ConvTranspose with output_shape")
    resolve = resolve_transposed_window_axes if is_transposed else resolve_window_axes
    kernel_shape = require_static(kernel_shape, "the shape of a window")
    return resolve(node.attrs, [*map(estimate_size, sizes)], kernel_shape)


def create_window(node: Node, axes: Sequence[WindowAxis]) -> Window:
    """Return the window between the node's first input and its output."""
    kernel_shape, strides, dilations, pads, *_ = zip(*axes, strict=True)
    sizes, auto_pad = node.x.shape[2:], node.attrs.get("auto_pad", "")
    if auto_pad.startswith("SAME") and node.type != "ConvTranspose":
        pads = tuple(map(partial(_compute_same_padding, auto_pad == "SAME_LOWER"), axes, sizes))
    return Window(sizes, node.shape[2:], kernel_shape, strides, dilations, pads, (1,) * len(axes))


def _compute_same_padding(is_lower: bool, axis: WindowAxis, size: Size) -> Size:
    """Return the padding before an axis, which depends only on `size` modulo the stride."""
    if isinstance(size, int):
        return axis.pad_begin
    pads = [axis.pad_same(n + 1, lower=is_lower).pad_begin for n in range(axis.stride)]
    remainder = (size - 1) % axis.stride
    return pads[0] + sum(
        (pad - previous) * min_size(remainder // n, 1)
        for n, (previous, pad) in enumerate(pairwise(pads), 1)
    )


def _convolve(builder: Builder, x: View, weights: View, window: Window) -> View:
    """`weights` is [group, output channel, input channel, *kernel]. Floats yield float32."""
    group_count, column_count, depth = weights.shape[:3]
    shape = (x.shape[0], *window.output_shape, group_count * column_count)
    spatial_axes = range(3, weights.rank)
    if column_count == depth == 1:
        taps = weights.select_axes((*spatial_axes, 0)).compact()
        body = Stencil("sum", x.move_axis(1, -1), window, taps)
        return builder.compute(body, get_accumulator_dtype(x.dtype), shape).move_axis(-1, 1)
    grouped = builder.reshape(x, (x.shape[0], group_count, depth, *window.input_shape))
    left = grouped.select_axes((1, 0, *spatial_axes, 2))
    right = weights.select_axes((0, *spatial_axes, 2, 1))
    return compute_product(builder, left, right, window, shape).move_axis(-1, 1)


def _split_groups(builder: Builder, node: Node, weights: View) -> View:
    group_count = node.attrs["group"]
    return builder.reshape(
        weights, (group_count, weights.shape[0] // group_count, *weights.shape[1:])
    )


def compute_convolution(builder: Builder, node: Node, x: View, weights: View) -> View:
    """Emit a Conv of these operands with the node's attributes, without a bias."""
    window = create_window(node, resolve_axes(node, weights.shape[2:]))
    return _convolve(builder, x, _split_groups(builder, node, weights), window)


def add_bias(builder: Builder, result: View, bias: View | None) -> View:
    """Add one element of `bias`, if there is one, to each channel."""
    if bias is None:
        return result
    return builder.map(Opcode.ADD, result, align_to_axis(builder, bias, 1, result.rank))


@register_lowering("Conv")
def _lower_conv(builder: Builder, node: Node) -> View:
    result = compute_convolution(builder, node, *node.inputs[:2])
    return cast_tensor(builder, add_bias(builder, result, node.get_input(2)), node.dtype)


@register_lowering("ConvTranspose")
def _lower_conv_transpose(builder: Builder, node: Node) -> View:
    x, weights = node.inputs[:2]
    axes = resolve_axes(node, weights.shape[2:])
    window = create_window(node, axes)
    weights = _split_groups(builder, node, weights).move_axis(1, 2)
    if weights.is_constant and node.attrs["group"] == 1 and set(window.dilations) == {1}:
        result = _convolve_by_phases(builder, x, weights.select_index(0, 0), window)
    else:
        for axis, size in enumerate(window.kernel_shape, 3):
            weights = weights.slice(axis, size - 1, size, -1)
        pads = tuple(axis.extent - 1 - axis.pad_begin for axis in axes)
        window = replace(
            window, strides=window.input_dilations, input_dilations=window.strides, pads=pads
        )
        result = _convolve(builder, x, weights, window)
    return cast_tensor(builder, add_bias(builder, result, node.get_input(2)), node.dtype)


def _convolve_by_phases(builder: Builder, x: View, weights: View, window: Window) -> View:
    """Emit a transposed convolution that does not multiply the zeros between its inputs.

    The outputs with one remainder modulo the stride (a phase) use the same taps. One ordinary
    convolution computes each phase as separate channels, which are then interleaved.
    """
    rank, strides, kernel_shape = window.rank, window.strides, window.kernel_shape
    channels, depth = require_static(weights.shape[:2], "the shape of constant weights")
    taps = tuple(math.ceil(k / s) for k, s in zip(kernel_shape, strides, strict=True))
    phase_shape = tuple(
        ceil_divide(size + pad, stride)
        for size, pad, stride in zip(window.output_shape, window.pads, strides, strict=True)
    )

    def compute_phase_weights() -> Array:
        padding = [(0, t * s - k) for t, s, k in zip(taps, strides, kernel_shape, strict=True)]
        split_shape = [n for pair in zip(taps, strides, strict=True) for n in pair]
        array = np.pad(weights.to_array(), [(0, 0), (0, 0), *padding])
        tap_axes = tuple(range(2, 2 + 2 * rank, 2))
        array = np.flip(array.reshape(channels, depth, *split_shape), tap_axes)
        return array.transpose(*(axis + 1 for axis in tap_axes), 0, 1, *tap_axes)

    ones, pads = (1,) * rank, tuple(count - 1 for count in taps)
    phase_window = Window(window.input_shape, phase_shape, taps, ones, ones, pads, ones)
    weight_shape = (1, math.prod(strides) * channels, depth, *taps)
    phase_weights = View.from_function(weights.dtype, weight_shape, compute_phase_weights)
    phases = _convolve(builder, x, phase_weights, phase_window)
    phases = builder.reshape(phases, (x.shape[0], *strides, channels, *phase_shape))
    interleaved_axes = [axis for n in range(rank) for axis in (rank + 2 + n, 1 + n)]
    shape = (x.shape[0], channels, *(n * s for n, s in zip(phase_shape, strides, strict=True)))
    channels_last = [0, *range(2, x.rank), 1]
    result = merge_axes(
        builder, phases.select_axes((0, rank + 1, *interleaved_axes)), shape, channels_last
    )
    for axis, (pad, size) in enumerate(zip(window.pads, window.output_shape, strict=True), 2):
        result = result.slice(axis, pad, size)
    return result
