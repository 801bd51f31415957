"""Rewrites an 8-bit convolution into an equivalent one for ONNX Runtime's fast x86 kernel.

That kernel needs int8 weights with a zero point of 0, a multiple of 4 input channels and at least
16 output channels. Its depthwise variant needs a multiple of 16 channels.
"""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from hal.plugin import Array, Op, get_constant, read_window_axes
from hal_cpu.ort.graph_editor import GraphEditor
from hal_cpu.passes.quantized_groups.editing import (
    detach_output,
    get_dequantize_inputs,
    replace_dequantize,
)

_MAX_DENSE_CHANNELS = 24
"""Up to this channel count, dense weights with zeros are faster than the slow depthwise kernel."""
_SLOW_KERNEL_OVERHEAD = 40
"""The extra cost of the general kernel per output element, in multiplications."""


def rewrite_convolution(editor: GraphEditor, op: Op) -> None:
    """Rewrite the quantized Conv `op` if the result is faster."""
    stored, quant, bias = op.inputs[1].constant, op.inputs[1].quant, op.input(2)
    if stored is None or stored.ndim != 4 or not quant or quant.bits != 8 or quant.axis:
        return
    if quant.block_size or (bias and not (bias.quant and bias.is_constant)):
        return
    if op.attrs["auto_pad"] not in ("NOTSET", "VALID") or None in get_dequantize_inputs(op, 1):
        return
    zero_points = np.array(quant.zero_points, np.int16)
    pixel_count = _choose_pixel_count(op, stored.shape)
    if not pixel_count and (zero_points == (0 if quant.signed else 128)).all():
        return
    x, weights = op.inputs[0].value, stored.astype(np.int16) - zero_points.reshape(-1, 1, 1, 1)
    if pixel_count:
        x, weights = _merge_pixels(editor, op, weights, pixel_count)
    if weights.min() < -128 or weights.max() > 127:
        channel_indices, weights = _split_weights(weights)
        if not (pixel_count or _is_split_profitable(op, channel_indices, weights)):
            return
        x = _repeat_channels(editor, op, x, channel_indices)
    replace_dequantize(editor, op, 0, [x, *get_dequantize_inputs(op, 0)[1:]])
    scales = _tile_parameter(editor, get_dequantize_inputs(op, 1)[1], pixel_count)
    zero_point = editor.constant(np.zeros(np.asarray(get_constant(scales)).shape, np.int8))
    int8_weights = editor.constant(weights.astype(np.int8))
    replace_dequantize(editor, op, 1, [int8_weights, scales, zero_point], axis=0)
    if bias and pixel_count:
        tiled_bias = editor.constant(np.tile(op.inputs[2].constant, pixel_count))
        _, *parameters = get_dequantize_inputs(op, 2)
        parameters = [_tile_parameter(editor, value, pixel_count) for value in parameters]
        replace_dequantize(editor, op, 2, [tiled_bias, *parameters], axis=0)


def _choose_pixel_count(op: Op, shape: tuple[int, ...]) -> int:
    """Return how many adjacent output pixels to merge into channels, or 0 for no rewrite."""
    output_channels, groups = shape[0], op.attrs["group"]
    channels = shape[1] * groups
    if groups > 1:
        if channels > _MAX_DENSE_CHANNELS or (output_channels == groups and groups % 16 == 0):
            return 0
    elif channels % 4 == 0:
        return 0
    input_width, output_width = (
        (operand.shape or (None,))[-1] for operand in (op.inputs[0], op.outputs[0])
    )
    if not (isinstance(input_width, int) and isinstance(output_width, int)):
        return 0
    for pixel_count in (1, 2, 4):
        input_pixel_count = pixel_count * (op.attrs.get("strides") or [1, 1])[1]
        is_aligned = (
            input_pixel_count * channels % 4 == 0
            and pixel_count * output_channels >= 16
            and pixel_count * output_channels % 4 == 0
        )
        if (
            is_aligned
            and input_pixel_count * channels <= 48
            and input_width % input_pixel_count == 0
            and output_width % pixel_count == 0
        ):
            return pixel_count
    return 0


def _merge_pixels(
    editor: GraphEditor, op: Op, weights: Array, pixel_count: int
) -> tuple[ir.Value, Array]:
    """Return the input and weights with adjacent pixels as channels, which is free in NHWC."""
    output_channels, group_channels, height, width = weights.shape
    row_axis, column_axis = read_window_axes(op.attrs, (height, width))
    groups, input_pixel_count = op.attrs["group"], pixel_count * column_axis.stride
    input_width = op.inputs[0].shape[-1] // input_pixel_count
    output_width = op.outputs[0].shape[-1] // pixel_count

    # For each output pixel and kernel column: the merged input column, and the pixel within it.
    starts = np.arange(pixel_count)[:, None] * column_axis.stride - column_axis.pad_begin
    taps, lanes = np.divmod(starts + np.arange(width) * column_axis.dilation, input_pixel_count)
    first_tap, last_tap = int(taps.min()), max(int(taps.max()), input_width - output_width)
    kernel_shape = height, last_tap - first_tap + 1
    channel_shape = pixel_count, output_channels, input_pixel_count, group_channels * groups
    merged = np.zeros((*channel_shape, *kernel_shape), weights.dtype)
    rows = np.arange(output_channels)[:, None]
    columns = rows // (output_channels // groups) * group_channels + np.arange(group_channels)
    for (pixel, column), tap in np.ndenumerate(taps):
        lane = lanes[pixel, column]
        merged[pixel, rows, lane, columns, :, tap - first_tap] = weights[..., column]
    merged = merged.reshape(pixel_count * output_channels, -1, *kernel_shape)

    op.node.attributes.clear()
    pad_end = output_width + last_tap - input_width
    for name, value in (
        ("pads", [row_axis.pad_begin, -first_tap, row_axis.pad_end, pad_end]),
        ("strides", [row_axis.stride, 1]),
        ("dilations", [row_axis.dilation, 1]),
    ):
        op.node.attributes.add(ir.AttrInt64s(name, value))
    identity, y = detach_output(editor, op), op.outputs[0].value
    y = _reshape_pixels(editor, identity, y, output_width * pixel_count, output_channels)
    identity.replace_input_with(0, y)
    x = _reshape_pixels(editor, op.node, op.inputs[0].value, input_width, merged.shape[1])
    return x, merged


def _reshape_pixels(
    editor: GraphEditor, consumer: ir.Node, x: ir.Value, width: int, channels: int
) -> ir.Value:
    """Reshape `x` in NHWC. ONNX Runtime convolves integers in NHWC, and cancels the Transposes."""
    x = editor.insert_typed(consumer, "Transpose", [x], perm=[0, 2, 3, 1])
    x = editor.insert_typed(consumer, "Reshape", [x, editor.constant([0, 0, width, channels])])
    return editor.insert_typed(consumer, "Transpose", [x], perm=[0, 3, 1, 2])


def _tile_parameter(
    editor: GraphEditor, value: ir.Value | None, repeat_count: int
) -> ir.Value | None:
    array = get_constant(value)
    if array is None or array.size == 1 or repeat_count < 2:
        return value
    return editor.constant(np.tile(array, repeat_count))


def _split_weights(weights: Array) -> tuple[Array, Array]:
    """Return input channel indices, with repetitions, and int8 weights for those channels.

    After subtraction of the zero point, some uint8 weights exceed int8. Their remainder is assigned
    to a copy of the input channel.
    """
    channels, channel_indices, parts = np.arange(weights.shape[1]), [], []
    while channels.size:
        channel_indices.append(channels)
        parts.append(weights.clip(-128, 127))
        weights = weights - parts[-1]
        has_remainder = weights.any((0, 2, 3))
        channels, weights = channels[has_remainder], weights[:, has_remainder]
    channel_count = sum(map(len, channel_indices))
    padding = max(-channel_count % 4, 16 - channel_count)
    padded = np.pad(np.concatenate(parts, 1), ((0, 0), (0, padding), (0, 0), (0, 0)))
    return np.pad(np.concatenate(channel_indices), (0, padding)), padded


def _is_split_profitable(op: Op, channel_indices: Array, weights: Array) -> bool:
    """Return whether the fast kernel saves more than copying the channels costs."""
    channels, output_channels = int(channel_indices.max()) + 1, len(weights)
    if op.attrs["group"] > 1 or channels % 4 or output_channels < 16 or output_channels % 4:
        return False
    copy_cost = channels * len(channel_indices) * np.prod(op.attrs.get("strides") or 1)
    return bool(copy_cost + weights[:, channels:].size < _SLOW_KERNEL_OVERHEAD * output_channels)


def _repeat_channels(editor: GraphEditor, op: Op, x: ir.Value, channel_indices: Array) -> ir.Value:
    """Gather `channel_indices` of `x`. A convolution with one-hot weights is the fastest way."""
    builder, operand = editor.insert_before(op.node), op.inputs[0]
    scale = get_dequantize_inputs(op, 0)[1]
    zero_point = np.array(operand.quant.zero_points[0], operand.dtype)
    one_hot = np.eye(channel_indices.max() + 1, dtype=np.int8)[channel_indices, :, None, None]
    weights = builder.add(
        "DequantizeLinear", one_hot, np.ones_like(get_constant(scale)), np.array(0, np.int8)
    )
    gathered = builder.add("Conv", builder.add("DequantizeLinear", x, scale, zero_point), weights)
    return editor.insert_typed(
        op.node, "QuantizeLinear", [gathered, scale, editor.constant(zero_point)], x.dtype
    )
