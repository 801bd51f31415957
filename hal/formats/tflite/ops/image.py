"""Pooling, resizing, and rearrangements between the spatial, channel and batch axes."""

from __future__ import annotations

import numpy as np
from onnx_ir import Value

from hal.formats.tflite.context import OperatorContext, register_converter
from hal.formats.tflite.emitter import SLICE_END
from hal.formats.tflite.ops.shapes import pad_input
from hal.formats.tflite.ops.windows import read_window_attributes


def _get_nchw_image(op: OperatorContext, dequantize: bool = True) -> Value:
    if op[0].rank != 4:
        raise ValueError(f"its input has rank {op[0].rank}, expected 4")
    return op.get_real(0, nchw=True) if dequantize else op.get_raw(0, nchw=True)


@register_converter("AVERAGE_POOL_2D", "MAX_POOL_2D", "L2_POOL_2D")
def _convert_pool(op: OperatorContext) -> None:
    emit, x = op.emit, _get_nchw_image(op)
    kernel_shape = [op.options["filter_height"], op.options["filter_width"]]
    attrs = read_window_attributes(op, op[0], kernel_shape)
    if op.type == "L2_POOL_2D":
        result = emit("Sqrt", emit("AveragePool", emit("Mul", x, x), **attrs))
    else:
        result = emit("MaxPool" if op.type == "MAX_POOL_2D" else "AveragePool", x, **attrs)
    op.set_output(op.apply_fused_activation(result), nchw=True)


@register_converter("LOCAL_RESPONSE_NORMALIZATION")
def _convert_local_response_normalization(op: OperatorContext) -> None:
    x, size = _get_nchw_image(op), 2 * op.options["radius"] + 1
    beta, bias = float(op.options["beta"]), float(op.options["bias"])
    alpha = float(op.options["alpha"] * size)  # ONNX divides `alpha` by `size`.
    op.set_output(op.emit("LRN", x, size=size, alpha=alpha, beta=beta, bias=bias), nchw=True)


def _get_integer_scales(op: OperatorContext) -> list[int] | None:
    """Return the NCHW scale factors of a resize operator, or None if they are not all integers."""
    output_sizes, input_sizes = op[1].constant, op[0].shape[1:3]
    if output_sizes is None or op.options["align_corners"]:
        return None
    pairs = list(zip(output_sizes.reshape(-1).tolist(), input_sizes, strict=True))
    if all(new > 0 and old and new % old == 0 for new, old in pairs):
        return [1, 1, *(new // old for new, old in pairs)]
    return None


@register_converter("RESIZE_BILINEAR")
def _convert_resize_bilinear(op: OperatorContext) -> None:
    emit, x = op.emit, _get_nchw_image(op)
    mode = "half_pixel" if op.options["half_pixel_centers"] else "asymmetric"
    mode = "align_corners" if op.options["align_corners"] else mode
    scales = sizes = None
    if factors := _get_integer_scales(op):
        scales = np.array(factors, np.float32)
    else:
        sizes = emit.make_vector(emit.get_dims(op.get_raw(0, nchw=True), 0, 2), op.get_raw(1))
    x = emit("Resize", x, None, scales, sizes, mode="linear", coordinate_transformation_mode=mode)
    op.set_output(x, nchw=True)


@register_converter("RESIZE_NEAREST_NEIGHBOR")
def _convert_resize_nearest(op: OperatorContext) -> None:
    emit, x = op.emit, _get_nchw_image(op, dequantize=False)
    factors = _get_integer_scales(op)
    if factors and op[0].info.dtype != np.int16:
        scales, mode = np.array(factors, np.float32), "asymmetric"
        x = emit(
            "Resize", x, None, scales, coordinate_transformation_mode=mode, nearest_mode="floor"
        )
        op.set_output(x, nchw=True)
        return
    # Resize rounds differently at pixel boundaries, so the graph computes TFLite's source indices,
    # in float32 and for sizes that may be dynamic.
    align_corners, half_pixel = op.options["align_corners"], op.options["half_pixel_centers"]
    output_sizes = emit.cast(emit.make_vector(op.get_raw(1)), np.float32)
    input_sizes = emit.cast(emit.get_dims(x, 2), np.float32)
    for axis in (0, 1):
        new, old = (emit("Gather", sizes, np.array(axis)) for sizes in (output_sizes, input_sizes))
        last_index = emit("Sub", old, 1)
        if align_corners:
            step = emit("Div", last_index, emit("Max", emit("Sub", new, 1), 1))
        else:
            step = emit("Div", old, new)
        indices = emit("Range", np.array(0, np.float32), new, 1)
        coordinates = emit("Mul", emit("Add", indices, 0.5 if half_pixel else 0), step)
        indices = emit("Floor", emit("Add", coordinates, 0.5 if align_corners else 0))
        x = emit("Gather", x, emit.cast(emit("Min", indices, last_index), np.int64), axis=2 + axis)
    op.set_output(x, nchw=True)


@register_converter("DEPTH_TO_SPACE", "SPACE_TO_DEPTH")
def _convert_depth_space(op: OperatorContext) -> None:
    emit, block = op.emit, op.options["block_size"]
    if not 0 < block < 1 << 15:
        raise ValueError(f"block_size must be in 1..32767, but is {block}")
    op_type = "DepthToSpace" if op.type == "DEPTH_TO_SPACE" else "SpaceToDepth"
    x = _get_nchw_image(op, dequantize=False)
    if op[0].info.dtype == np.float32:
        op.set_output(emit(op_type, x, blocksize=block), nchw=True)
        return
    # Engines implement these operators for few types, so other types use Reshape and Transpose.
    batch, channels, height, width = (emit.get_dims(x, axis, axis + 1) for axis in range(4))
    if op.type == "DEPTH_TO_SPACE":
        depth = emit("Div", channels, block * block)
        split_shape, perm = (batch, block, block, depth, height, width), (0, 3, 4, 1, 5, 2)
        output_shape = (batch, depth, emit("Mul", height, block), emit("Mul", width, block))
    else:
        rows, columns = emit("Div", height, block), emit("Div", width, block)
        split_shape, perm = (batch, channels, rows, block, columns, block), (0, 3, 5, 1, 2, 4)
        output_shape = (batch, emit("Mul", channels, block * block), rows, columns)
    x = emit.transpose(emit.reshape(x, emit.make_vector(*split_shape)), perm)
    op.set_output(emit.reshape(x, emit.make_vector(*output_shape)), nchw=True)


def _read_block_layout(op: OperatorContext) -> tuple[list[int], bool, int]:
    """Return the block shape, whether to use NCHW, and the first spatial axis in that layout."""
    block_shape = op.get_int_list(1, "block shape")
    if min(block_shape) < 1 or op[0].rank != len(block_shape) + 2:
        raise ValueError(f"block shape {block_shape} is invalid for an input of rank {op[0].rank}")
    nchw = op.should_use_nchw(0)
    return block_shape, nchw, 2 if nchw else 1


@register_converter("SPACE_TO_BATCH_ND")
def _convert_space_to_batch(op: OperatorContext) -> None:
    emit, (block_shape, nchw, start) = op.emit, _read_block_layout(op)
    no_padding = np.zeros((1, 2), np.int64)
    x = pad_input(op, emit("Concat", no_padding, op.get_int64(2), no_padding, axis=0), nchw)
    count, rank = len(block_shape), len(block_shape) + 2
    sizes: list[Value | int] = [-1, *(emit.get_dims(x, axis, axis + 1) for axis in range(1, rank))]
    for axis, block in enumerate(block_shape, start):
        sizes[axis] = emit("Div", emit.make_vector(sizes[axis]), block)
    split_sizes = [size for pair in zip(sizes[start:], block_shape, strict=False) for size in pair]
    x = emit.reshape(x, emit.make_vector(*sizes[:start], *split_sizes, *sizes[start + count :]))
    block_axes = [start + 2 * index + 1 for index in range(count)]
    x = emit.transpose(x, block_axes + [a for a in range(rank + count) if a not in block_axes])
    op.set_output(emit.reshape(x, emit.make_vector(*sizes)), nchw)


@register_converter("BATCH_TO_SPACE_ND")
def _convert_batch_to_space(op: OperatorContext) -> None:
    emit, (block_shape, nchw, start) = op.emit, _read_block_layout(op)
    x, count = op.get_raw(0, nchw), len(block_shape)
    sizes: list[Value | int] = [-1, *(emit.get_dims(x, a, a + 1) for a in range(1, count + 2))]
    x = emit.reshape(x, emit.make_vector(*block_shape, *sizes))
    perm = list(range(count, 2 * count + 2))
    for index, block in enumerate(block_shape):
        perm.insert(start + 2 * index + 1, index)
        sizes[start + index] = emit("Mul", emit.make_vector(sizes[start + index]), block)
    x = emit.reshape(emit.transpose(x, perm), emit.make_vector(*sizes))
    starts, end_crops = (emit("Gather", op.get_int64(2), np.array(i), axis=1) for i in (0, 1))
    ends = emit("Where", emit("Equal", end_crops, 0), [SLICE_END], emit("Neg", end_crops))
    op.set_output(emit("Slice", x, starts, ends, range(start, start + count)), nchw)
