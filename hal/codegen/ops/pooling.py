"""Pools of any rank, and LRN, which pools across channels."""

from __future__ import annotations

from functools import reduce

import numpy as np

from hal.codegen.builder import Builder, get_accumulator_dtype
from hal.codegen.expressions import FLOAT, Expression, Opcode
from hal.codegen.kernels.reduction import ReductionKind, ReductionPass
from hal.codegen.kernels.stencil import Stencil
from hal.codegen.kernels.window import Window
from hal.codegen.ops.convolution import create_window, resolve_axes
from hal.codegen.ops.elementwise import cast_tensor
from hal.codegen.ops.node import Node, register_lowering
from hal.codegen.symbolic import is_static, multiply_sizes, require_static
from hal.codegen.views import View
from hal.plugin import DeclineError, WindowAxis


def _pool_window(builder: Builder, kind: ReductionKind, x: View, window: Window | None) -> View:
    """Reduce each position of `window`, or with None all spatial axes."""
    if window is None or (
        window.kernel_shape == window.input_shape
        and not any(window.pads)
        and set(window.output_shape + window.dilations) == {1}
    ):
        return builder.reduce(ReductionPass(kind), range(2, x.rank), x)
    body = Stencil(kind, x.move_axis(1, -1), window)
    return builder.compute(body, get_accumulator_dtype(x.dtype), body.extents).move_axis(-1, 1)


def _get_window(node: Node) -> Window | None:
    if node.type.startswith("Global"):
        return None
    return create_window(node, resolve_axes(node, node.attrs["kernel_shape"]))


@register_lowering("MaxPool", "GlobalMaxPool")
def _lower_max_pool(builder: Builder, node: Node) -> View:
    if node.has_output(1):
        raise DeclineError("the output 'Indices' of MaxPool is not supported")
    return cast_tensor(builder, _pool_window(builder, "max", node.x, _get_window(node)), node.dtype)


@register_lowering("GlobalAveragePool")
def _lower_global_average_pool(builder: Builder, node: Node) -> View:
    total, count = _pool_window(builder, "sum", node.x, None), multiply_sizes(node.x.shape[2:])
    return builder.map(lambda x: Opcode.EXACT_DIVIDE(x, count), total, dtype=node.dtype)


@register_lowering("AveragePool")
def _lower_average_pool(builder: Builder, node: Node) -> View:
    axes = resolve_axes(node, node.attrs["kernel_shape"])
    window, includes_padding = create_window(node, axes), node.attrs.get("count_include_pad")
    is_padded = any(axis.pad_begin or axis.pad_end for axis in axes) or (
        node.attrs["auto_pad"].startswith("SAME") and not is_static(*window.input_shape)
    )
    if not node.attrs.get("ceil_mode") and (includes_padding or not is_padded):
        divisor = View.from_scalar(window.tap_count)
    elif is_static(*window.input_shape) or (
        includes_padding and (is_padded or max(window.dilations) > 1)
    ):
        divisor = _count_taps(window, axes, bool(includes_padding))
    else:
        ones = View.from_scalar(1).expand((1, 1, *window.input_shape))
        divisor = _pool_window(builder, "sum", ones, window)
    total = _pool_window(builder, "sum", node.x, window)
    return builder.map(Opcode.EXACT_DIVIDE, total, divisor, dtype=node.dtype)


def _count_taps(window: Window, axes: list[WindowAxis], includes_padding: bool) -> View:
    """Return a constant with the number of elements that each output averages."""
    sizes = require_static(window.input_shape + window.output_shape, "the size of a padded pool")
    counts = []
    for axis, size, output_size in zip(axes, sizes, sizes[window.rank :], strict=False):
        starts = np.arange(output_size) * axis.stride - axis.pad_begin
        taps = starts[:, None] + np.arange(axis.kernel_size) * axis.dilation
        low, high = (-axis.pad_begin, size + axis.pad_end) if includes_padding else (0, size)
        if includes_padding and max(window.dilations) > 1 and taps.max() >= high:
            raise DeclineError("engines differ on the count of a dilated window past the padding")
        count = np.count_nonzero((low <= taps) & (taps < high), axis=1)
        counts.append(count[:1] if len(set(count)) == 1 else count)
    return View.from_array(reduce(np.multiply.outer, counts).astype(FLOAT))


@register_lowering("LpPool", "GlobalLpPool")
def _lower_lp_pool(builder: Builder, node: Node) -> View:
    p = node.attrs["p"]

    def compute_term(x: Expression, exponent: Expression) -> Expression:
        return abs(x) if p == 1 else x * x if p == 2 else Opcode.POW(abs(x), exponent)

    def compute_root(x: Expression, exponent: Expression) -> Expression:
        return x if p == 1 else Opcode.SQRT(x) if p == 2 else Opcode.POW(x, 1 / exponent)

    terms = builder.map(compute_term, node.x, View.from_scalar(p), dtype=FLOAT)
    total = _pool_window(builder, "sum", terms, _get_window(node))
    return builder.map(compute_root, total, View.from_scalar(p), dtype=node.dtype)


@register_lowering("LRN")
def _lower_lrn(builder: Builder, node: Node) -> View:
    size, shape = node.attrs["size"], node.shape[1:]
    ones, pads = (1,) * len(shape), ((size - 1) // 2, *[0] * (len(shape) - 1))
    window = Window(shape, shape, (size, *ones[1:]), ones, ones, pads, ones)
    squares = builder.map(lambda x: x * x, node.x, dtype=FLOAT).insert_axis(1)
    sums = _pool_window(builder, "sum", squares, window).select_index(1, 0)
    parameters = node.attrs["bias"], node.attrs["alpha"] / size, node.attrs["beta"]
    return builder.map(
        lambda x, total, bias, alpha, beta: x / Opcode.POW(bias + alpha * total, beta),
        node.x,
        sums,
        *map(View.from_scalar, parameters),
    )
