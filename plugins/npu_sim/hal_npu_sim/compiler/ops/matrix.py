"""Convolutions and matrix products."""

from itertools import product
from math import gcd, prod

import numpy as np

from hal.plugin import Op, WindowAxis
from hal_npu_sim import commands as isa
from hal_npu_sim.compiler.lowering import (
    Lowering,
    dequantize_constant,
    get_output_stage,
    get_quantization,
    register_rule,
    require,
    require_8_bit_dtype,
)
from hal_npu_sim.compiler.ops.channels import (
    create_affine_table,
    create_channel_table,
    create_zero_point_table,
    get_zero_points,
)
from hal_npu_sim.compiler.ops.windows import (
    create_index_map,
    create_output_image,
    create_window,
    get_window_axes,
    view_as_image,
)
from hal_npu_sim.compiler.tasks import Access
from hal_npu_sim.compiler.tensors import Tensor

_POINTWISE_AXES = [WindowAxis(), WindowAxis()]


@register_rule("Conv")
def _lower_conv(lowering: Lowering, op: Op) -> None:
    """Lower to a grouped matrix task, or to a depthwise one if each group has one input channel."""
    image, weights = _get_operands(lowering, op)
    image, kernel_shape, groups = view_as_image(image), weights.shape[2:], op.attrs["group"]
    # [kernel rows, kernel columns, input channels per group, output channels]
    weights = view_as_image(weights).transpose((1, 2, 3, 0))
    out, window_axes = create_output_image(lowering, op), get_window_axes(op, kernel_shape)
    channel_count = out.shape[3]
    require(
        image.shape[3] == weights.shape[2] * groups, "its weights do not match its input channels"
    )
    table = create_channel_table(
        op, axis=0, channel_count=channel_count, depth=prod(weights.shape[:3])
    )
    if groups == 1 or weights.shape[2] > 1:
        _add_grouped_task(
            lowering, op, image, _split_groups(weights, groups), table, out, window_axes
        )
        return
    # Depthwise. With a channel multiplier above 1, each input channel is repeated first.
    image = lowering.reshape_tensor(
        image[..., None].broadcast((*image.shape, channel_count // groups)),
        (*image.shape[:3], channel_count),
    )
    _add_depthwise_task(lowering, op, image, weights[:, :, 0], table, out, window_axes)


@register_rule("BatchNormalization")
def _lower_batch_normalization(lowering: Lowering, op: Op) -> None:
    get_quantization(op.inputs[0])
    require(
        len(op.outputs) == 1 and not op.attrs.get("training_mode"), "training mode is unsupported"
    )
    gains, offsets, means, variances = map(dequantize_constant, op.inputs[1:])
    with np.errstate(all="ignore"):
        gains = gains / np.sqrt(variances + op.attrs["epsilon"])
        weights, table = create_affine_table(op, gains, offsets - gains * means)
    data = lowering.get_tensor(op.inputs[0])
    result = lowering.create_tensor(op.outputs[0], (0, *range(2, len(data.shape)), 1))
    image, out = (
        view_as_image(tensor if len(tensor.shape) > 2 else tensor[..., None])
        for tensor in (data, result)
    )
    _add_depthwise_task(lowering, op, image, weights[None, None], table, out, _POINTWISE_AXES)


def _add_depthwise_task(
    lowering: Lowering,
    op: Op,
    image: Tensor,
    weights: Tensor,
    table: Tensor,
    out: Tensor,
    window_axes: list[WindowAxis],
) -> None:
    reads = [
        Access(image, 0, *map(create_index_map, window_axes, (1, 2)), 3),
        Access(weights, None, None, 3, packed=True),
        Access(table, None, 3),
    ]
    operation = isa.Depthwise(
        create_window(*window_axes), get_quantization(op.inputs[0]).zero_point, get_output_stage(op)
    )
    lowering.add_task(operation, reads, out)


@register_rule("ConvTranspose")
def _lower_conv_transpose(lowering: Lowering, op: Op) -> None:
    """Lower to one convolution per phase of the stride, so that no inserted zero is computed."""
    image, weights = _get_operands(lowering, op)
    image, kernel_shape, groups = view_as_image(image), weights.shape[2:], op.attrs["group"]
    require(image.shape[3] == weights.shape[0], "its weights do not match its input channels")
    weights = _split_groups(view_as_image(weights).transpose((1, 2, 3, 0)), groups)
    weights = weights.transpose((0, 1, 2, 4, 3))
    out, window_axes = create_output_image(lowering, op), get_window_axes(op, kernel_shape)
    table = create_channel_table(
        op, axis=1, channel_count=out.shape[3], depth=prod(weights.shape[1:4]), repeats=groups
    )
    phases = (
        range(min(window_axis.stride, size))
        for window_axis, size in zip(window_axes, out.shape[1:3], strict=True)
    )
    for row, col in product(*phases):
        rows, row_axis = _select_phase_taps(window_axes[0], row)
        cols, col_axis = _select_phase_taps(window_axes[1], col)
        taps, phase_axes = weights[:, rows, cols], [row_axis, col_axis]
        if not taps.array.size:  # bias only: use weights equal to their zero point
            zero_point_values = table.array[2].astype(weights.dtype).reshape(groups, 1, 1, 1, -1)
            taps = Tensor.from_constant(zero_point_values).broadcast(weights[:, :1, :1].shape)
            phase_axes = _POINTWISE_AXES
        part = out[:, row :: window_axes[0].stride, col :: window_axes[1].stride]
        _add_grouped_task(lowering, op, image, taps, table, part, phase_axes)


def _select_phase_taps(window_axis: WindowAxis, phase: int) -> tuple[slice, WindowAxis]:
    """Return the kernel taps, reversed, and the window for outputs `phase + i * stride`."""
    kernel_size, stride, dilation, pad_begin = window_axis[:4]
    taps = [k for k in range(kernel_size) if (phase + pad_begin - k * dilation) % stride == 0]
    if not taps:
        return slice(0), WindowAxis()
    divisor = gcd(stride, dilation)
    padding = (taps[-1] * dilation - phase - pad_begin) // stride
    phase_axis = WindowAxis(len(taps), 1, dilation // divisor, padding)
    return slice(taps[-1], None, -stride // divisor), phase_axis


@register_rule("Gemm")
def _lower_gemm(lowering: Lowering, op: Op) -> None:
    left, right = _get_operands(lowering, op)
    require(op.attrs["alpha"] > 0, "its alpha must be positive")
    left = left.transpose((1, 0)) if op.attrs["transA"] else left
    right = right.transpose((1, 0)) if op.attrs["transB"] else right
    _add_product_task(lowering, op, left, right, 0 if op.attrs["transB"] else 1)


@register_rule("MatMul", "MatMulInteger")
def _lower_matmul(lowering: Lowering, op: Op) -> None:
    left, right = _get_operands(lowering, op)
    left = left[None] if len(left.shape) == 1 else left
    if len(right.shape) == 1:
        _add_product_task(lowering, op, left, right[:, None], None)
    else:
        _add_product_task(lowering, op, left, right, len(right.shape) - 1)


def _add_product_task(
    lowering: Lowering, op: Op, left: Tensor, right: Tensor, axis: int | None
) -> None:
    """Add `left @ right` as a 1x1 convolution. The weights' output channels are along `axis`."""
    depth, channel_count = right.shape[-2:]
    result = lowering.create_tensor(op.outputs[0])
    create_table = create_zero_point_table if op.type == "MatMulInteger" else create_channel_table
    table = create_table(op, axis, channel_count, depth)
    if prod(right.shape[:-2]) == 1:  # the batch shares one matrix
        left = lowering.reshape_tensor(left, (-1, depth))
        right = lowering.reshape_tensor(right, (depth, channel_count))
    batch = np.broadcast_shapes(left.shape[:-2], right.shape[:-2])
    out = lowering.reshape_tensor(result, (*batch, 1, 1, -1, channel_count))
    image, weights = (
        tensor.broadcast(batch + tensor.shape[-2:])[..., None, None, :, :]
        for tensor in (left, right)
    )
    _add_matrix_task(
        lowering, op, image, weights, table.broadcast(batch + table.shape), out, _POINTWISE_AXES
    )


def _get_operands(lowering: Lowering, op: Op) -> tuple[Tensor, Tensor]:
    get_quantization(op.inputs[0], allow_raw=op.type == "MatMulInteger")
    require_8_bit_dtype(op.inputs[1])
    return lowering.get_tensor(op.inputs[0]), lowering.get_tensor(op.inputs[1])


def _split_groups(tensor: Tensor, groups: int) -> Tensor:
    """Return a view of a [..., groups * n] tensor as [groups, ..., n]."""
    require(tensor.shape[-1] % groups == 0, "its channels do not divide into its groups")
    return tensor.create_view(
        lambda array: np.moveaxis(array.reshape(*array.shape[:-1], groups, -1, copy=False), -2, 0)
    )


def _add_grouped_task(
    lowering: Lowering,
    op: Op,
    image: Tensor,
    weights: Tensor,
    table: Tensor,
    out: Tensor,
    window_axes: list[WindowAxis],
) -> None:
    image, table, out = (_split_groups(tensor, weights.shape[0]) for tensor in (image, table, out))
    _add_matrix_task(lowering, op, image, weights, table, out, window_axes)


def _add_matrix_task(
    lowering: Lowering,
    op: Op,
    image: Tensor,
    weights: Tensor,
    table: Tensor,
    out: Tensor,
    window_axes: list[WindowAxis],
) -> None:
    """Add a `Matrix` task. Its tensors may share outer axes: groups, or a batch of matrices."""
    *outer, batch, row, col, channel, depth = range(len(out.shape) + 1)
    reads = [
        Access(image, *outer, batch, *map(create_index_map, window_axes, (row, col)), depth),
        Access(weights, *outer, None, None, depth, channel, packed=True),
        Access(table, *outer, None, channel),
    ]
    if op.type == "MatMulInteger":
        zero_point_values = get_zero_points(op, 2)
        require(zero_point_values.size == 1, "its input needs a single zero point")
        zero_point, output = zero_point_values.item(), isa.Output(0, -(2**31), 2**31 - 1)
    else:
        zero_point, output = get_quantization(op.inputs[0]).zero_point, get_output_stage(op)
    rounds_once = op.source == "tflite.FULLY_CONNECTED" and image.dtype == np.uint8  # as in LiteRT
    operation = isa.Matrix(create_window(*window_axes), zero_point, output, rounds_once)
    lowering.add_task(operation, reads, out, reduced_shape=image.shape[-1:], outer_rank=len(outer))
