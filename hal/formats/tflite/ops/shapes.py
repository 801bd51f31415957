"""Operators that rearrange elements or create tensors. Quantized inputs are not dequantized."""

from __future__ import annotations

import numpy as np
from onnx_ir import Value

from hal.errors import DeclineError
from hal.formats.tflite.context import (
    OperatorContext,
    add_plan_note,
    normalize_axis,
    register_converter,
)
from hal.formats.tflite.emitter import (
    SLICE_END,
    count_elements,
    create_constant,
    get_dtype,
    get_shape,
    set_type,
)
from hal.formats.tflite.tensors import get_nchw_perm, get_nhwc_perm, get_quantization


@register_converter("RESHAPE")
def _convert_reshape(op: OperatorContext) -> None:
    shape_input, declared = op.get_optional(1), op.scope.session.get_declared_shape(op.outputs[0])
    if shape_input and shape_input.rank == 1 and get_dtype(shape_input.native_value).kind == "i":
        shape: Value | list[int] = op.get_int64(1)
        is_inferable = declared.count(None) == 1 and 0 not in declared
        if shape_input.constant is None and is_inferable and shape_input.shape == (len(declared),):
            shape = [size or -1 for size in declared]  # Avoids computing the batch size per run.
    else:
        shape = list(op.options["new_shape"] or ())
        shape = [] if shape == [0] else shape  # Old converters wrote a scalar's shape as [0].
    x = op[0].get_row_major_value(op.emit)
    result = op.emit.reshape(x, shape)
    input_count, output_count = count_elements(x), count_elements(result)
    if None not in (input_count, output_count) and input_count != output_count:
        raise ValueError(f"{input_count} elements cannot be reshaped to {get_shape(result)}")
    op.set_output(result)


@register_converter("SQUEEZE")
def _convert_squeeze(op: OperatorContext) -> None:
    shape, squeeze_dims = op[0].shape, op.options["squeeze_dims"]
    if not squeeze_dims and None in shape:
        op.set_output(op.emit("Squeeze", op.get_raw(0)))
        return
    unit_axes = [axis for axis, size in enumerate(shape) if size == 1]
    axes = sorted({normalize_axis(axis, len(shape)) for axis in squeeze_dims or unit_axes})
    op.set_output(op.emit("Squeeze", op.get_raw(0), axes) if axes else op.get_raw(0))


@register_converter("EXPAND_DIMS")
def _convert_expand_dims(op: OperatorContext) -> None:
    axis = normalize_axis(op.get_int_list(1, "axis")[0], op[0].rank + 1)
    op.set_output(op.emit("Unsqueeze", op.get_raw(0), [axis]))


@register_converter("TRANSPOSE")
def _convert_transpose(op: OperatorContext) -> None:
    tensor, rank = op[0], op[0].rank
    perm = [
        normalize_axis(axis, rank, tensor.is_nchw) for axis in op.get_int_list(1, "permutation")
    ]
    if sorted(perm) != list(range(rank)):
        raise ValueError(f"{perm} is not a permutation of {rank} axes")
    if rank == 4 and perm == get_nhwc_perm(4) and tensor.constant is None:
        # As in models from PyTorch, the input already is the NCHW form of the output.
        op.set_output(tensor.native_value, nchw=True)
    else:
        op.set_output(op.emit.transpose(tensor.native_value, perm))


@register_converter("CONCATENATION")
def _convert_concatenation(op: OperatorContext) -> None:
    indices, quant = range(len(op.inputs)), get_quantization(op.outputs[0])
    nchw = op.should_use_nchw(*indices)
    axis = normalize_axis(op.options["axis"], op[0].rank, nchw) if op[0].rank else 0
    has_same_quant = all(quant is None or quant.is_equivalent(op[i].quant) for i in indices)
    is_copy = has_same_quant and not op.options["fused_activation_function"]
    values = [(op.get_raw if is_copy else op.get_real)(index, nchw) for index in indices]
    if not op[0].rank:
        values = [op.emit.reshape(value, [1]) for value in values]
    op.set_output(op.apply_fused_activation(op.emit("Concat", *values, axis=axis)), nchw)


@register_converter("PACK")
def _convert_pack(op: OperatorContext) -> None:
    emit, axis = op.emit, normalize_axis(op.options["axis"], op[0].rank + 1)
    values = [emit("Unsqueeze", op.get_raw(index), [axis]) for index in range(len(op.inputs))]
    op.set_output(emit("Concat", *values, axis=axis))


@register_converter("UNPACK")
def _convert_unpack(op: OperatorContext) -> None:
    axis, count = normalize_axis(op.options["axis"], op[0].rank), len(op.outputs)
    if op[0].shape[axis] not in (None, count):
        raise ValueError(f"it has {count} outputs, but axis {axis} has size {op[0].shape[axis]}")
    for index in range(count):
        op.set_output(op.emit("Gather", op.get_raw(0), np.array(index), axis=axis), index=index)


@register_converter("SPLIT", "SPLIT_V")
def _convert_split(op: OperatorContext) -> None:
    emit, count = op.emit, len(op.outputs)
    data_index, axis_index = (1, 0) if op.type == "SPLIT" else (0, 2)
    nchw = op[data_index].is_nchw
    x = op.get_raw(data_index, nchw)
    axis = normalize_axis(op.get_int_list(axis_index, "axis")[0], op[data_index].rank, nchw)
    axis_size = emit.get_dims(x, axis, axis + 1)
    if op.type == "SPLIT":
        sizes = emit("Mul", emit("Div", axis_size, count), [1] * count)
    else:  # One size may be -1, which means the remainder.
        sizes, array = op.get_int64(1), op[1].constant
        size_sum = emit("ReduceSum", sizes) if array is None else emit.make_vector(int(array.sum()))
        remainder = emit("Sub", emit("Sub", axis_size, size_sum), 1)
        if array is None or (array < 0).any():
            sizes = emit("Where", emit("Less", sizes, 0), remainder, sizes)
    x = emit.cast(x, np.int32) if get_dtype(x) == np.int16 else x
    for index, value in enumerate(emit.add_typed("Split", count, x, sizes, axis=axis)):
        if value.shape is None:  # `sizes` is dynamic.
            shape = tuple(None if a == axis else size for a, size in enumerate(get_shape(x) or ()))
            set_type(value, get_dtype(x), shape)
        op.set_output(value, nchw, index)


def pad_input(
    op: OperatorContext, paddings: Value, nchw: bool, pad_value: Value | None = None
) -> Value:
    """Pad input 0 by `paddings`, a (before, after) row per axis. The default value is a real 0."""
    emit, x, quant, rank = op.emit, op.get_raw(0, nchw), op[0].quant, op[0].rank
    if get_shape(paddings) not in ((rank, 2), (None, 2), None):
        raise ValueError(f"its paddings have the shape {get_shape(paddings)}, expected ({rank}, 2)")
    if nchw:
        paddings = emit("Gather", paddings, get_nchw_perm(rank))
    pads, dtype = emit.reshape(emit.transpose(paddings, (1, 0)), [-1]), get_dtype(x)
    if pad_value is None and quant:
        pad_value = create_constant(np.array(quant.zero_points[0]).astype(dtype))
    kernel_dtype = np.int32 if dtype == np.int16 else dtype
    pad_value = None if pad_value is None else emit.cast(emit.reshape(pad_value, []), kernel_dtype)
    mode = "reflect" if op.type == "MIRROR_PAD" else None
    return emit.cast(emit("Pad", emit.cast(x, kernel_dtype), pads, pad_value, mode=mode), dtype)


@register_converter("PAD", "PADV2")
def _convert_pad(op: OperatorContext) -> None:
    nchw, pad_value = op[0].is_nchw, op.get_raw(2) if op.get_optional(2) else None
    op.set_output(pad_input(op, op.get_int64(1), nchw, pad_value), nchw)


@register_converter("MIRROR_PAD")
def _convert_mirror_pad(op: OperatorContext) -> None:
    emit, nchw = op.emit, op[0].is_nchw
    if not op.options["mode"]:
        op.set_output(pad_input(op, op.get_int64(1), nchw), nchw)
        return
    x = op.get_raw(0, nchw)  # ONNX's Pad has no SYMMETRIC mode, which repeats the edge element.
    paddings = op.get_constant(1, "paddings").reshape(op[0].rank, 2)
    paddings = paddings[get_nchw_perm(op[0].rank)] if nchw else paddings
    for axis, (before, after) in enumerate(paddings.tolist()):
        head = [emit("Slice", x, [before - 1], [-SLICE_END], [axis], [-1])] if before else []
        tail = [emit("Slice", x, [-1], [-1 - after], [axis], [-1])] if after else []
        x = emit("Concat", *head, x, *tail, axis=axis) if head or tail else x
    op.set_output(x, nchw)


@register_converter("TILE")
def _convert_tile(op: OperatorContext) -> None:
    nchw, repeats = op[0].is_nchw, op.get_int64(1)
    if nchw:
        repeats = op.emit("Gather", repeats, get_nchw_perm(op[0].rank))
    op.set_output(op.emit("Tile", op.get_raw(0, nchw), repeats), nchw)


@register_converter("REVERSE_V2")
def _convert_reverse(op: OperatorContext) -> None:
    nchw = op[0].is_nchw
    axes = [normalize_axis(axis, op[0].rank, nchw) for axis in op.get_int_list(1, "axes")]
    starts, ends, steps = ([value] * len(axes) for value in (-1, -SLICE_END, -1))
    op.set_output(op.emit("Slice", op.get_raw(0, nchw), starts, ends, axes, steps), nchw)


@register_converter("REVERSE_SEQUENCE")
def _convert_reverse_sequence(op: OperatorContext) -> None:
    emit, rank = op.emit, op[0].rank
    leading_axes = [normalize_axis(op.options[name], rank) for name in ("seq_dim", "batch_dim")]
    perm = leading_axes + [axis for axis in range(rank) if axis not in leading_axes]
    result = emit("ReverseSequence", emit.transpose(op.get_raw(0), perm), op.get_int64(1))
    op.set_output(emit.transpose(result, np.argsort(perm).tolist()))


@register_converter("BROADCAST_TO")
def _convert_broadcast_to(op: OperatorContext) -> None:
    op.set_output(op.emit("Expand", op.get_raw(0), op.get_int64(1)))


@register_converter("BROADCAST_ARGS")
def _convert_broadcast_args(op: OperatorContext) -> None:
    emit, lengths = op.emit, [op[index].shape[0] for index in (0, 1)]
    if lengths[0] is None or lengths[1] is None or max(lengths[0], lengths[1]) > 32:
        raise DeclineError(f"its inputs must have static lengths of at most 32, not {lengths}")
    rank = max(lengths[0], lengths[1])
    a, b = (emit.make_vector(*[1] * (rank - (lengths[i] or 0)), op.get_raw(i)) for i in (0, 1))
    op.set_output(emit("Where", emit("Equal", a, 1), b, a))


@register_converter("FILL")
def _convert_fill(op: OperatorContext) -> None:
    op.set_output(op.emit("Expand", op.get_raw(1), op.get_int64(0)))


@register_converter("ZEROS_LIKE")
def _convert_zeros_like(op: OperatorContext) -> None:
    x = op[0].native_value
    op.set_output(op.emit("Expand", np.zeros((), get_dtype(x)), op.emit.get_dims(x)), op[0].is_nchw)


@register_converter("RANGE")
def _convert_range(op: OperatorContext) -> None:
    op.set_output(op.emit("Range", *(op.emit.reshape(op.get_raw(i), []) for i in range(3))))


@register_converter("SHAPE")
def _convert_shape(op: OperatorContext) -> None:
    tensor = op[0].complex_parts[0] if op[0].complex_parts else op[0]
    sizes = op.emit.get_dims(tensor.native_value)
    op.set_output(op.emit("Gather", sizes, get_nhwc_perm(tensor.rank)) if tensor.is_nchw else sizes)


@register_converter("RANK")
def _convert_rank(op: OperatorContext) -> None:
    op.set_output(create_constant(np.array(op[0].rank, np.int32)))


@register_converter("ONE_HOT")
def _convert_one_hot(op: OperatorContext) -> None:
    """ONNX's OneHot is not used, because it wraps negative indices and TFLite does not."""
    emit, output_rank = op.emit, op[0].rank + 1
    axis = normalize_axis(op.options["axis"], output_rank)
    classes = emit("Range", np.array(0, np.int64), emit.reshape(op.get_int64(1), []), 1)
    classes = emit.reshape(classes, [-1, *[1] * (output_rank - 1 - axis)])
    is_hot = emit("Equal", emit("Unsqueeze", op.get_int64(0), [axis]), classes)
    op.set_output(emit.select(is_hot, *(emit.reshape(op.get_raw(index), []) for index in (2, 3))))


@register_converter("MATRIX_DIAG", "MATRIX_SET_DIAG")
def _convert_matrix_diag(op: OperatorContext) -> None:
    emit = op.emit
    if op.type == "MATRIX_DIAG":
        diagonal = op.get_raw(0)
        off_diagonal = create_constant(np.zeros((), get_dtype(diagonal)))
        sizes = [emit.get_dims(diagonal, -1)] * 2
    else:
        off_diagonal, diagonal = op.get_raw(0), op.get_raw(1)
        sizes = [emit.get_dims(off_diagonal, -2, -1), emit.get_dims(off_diagonal, -1)]
    rows, columns = (emit("Range", np.array(0, np.int64), emit.reshape(n, []), 1) for n in sizes)
    indices = emit("Min", columns, emit("Sub", emit.get_dims(diagonal, -1), 1))
    diagonal = emit("Unsqueeze", emit("Gather", diagonal, indices, axis=-1), [-2])
    is_diagonal = emit("Equal", emit("Unsqueeze", rows, [1]), columns)
    op.set_output(emit.select(is_diagonal, diagonal, off_diagonal))


@register_converter("RANDOM_UNIFORM", "RANDOM_STANDARD_NORMAL")
def _convert_random(op: OperatorContext) -> None:
    op_type = "RandomUniformLike" if op.type == "RANDOM_UNIFORM" else "RandomNormalLike"
    result = op.emit(op_type, op.emit("ConstantOfShape", op.get_int64(0)))
    add_plan_note(result, "its random numbers differ from LiteRT's for the same seed")
    op.set_output(result)
