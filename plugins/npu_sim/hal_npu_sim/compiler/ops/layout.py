"""Data movement operators. Most lower to views, and the others to DMA."""

from collections.abc import Callable
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from hal.plugin import Op, get_dtype_name
from hal_npu_sim.compiler.lowering import (
    FLOAT_REASON,
    Lowering,
    get_parameter,
    get_quantization,
    get_static_shape,
    register_rule,
    require,
    require_8_bit_dtype,
)
from hal_npu_sim.compiler.ops.activations import requantize_tensor
from hal_npu_sim.compiler.tensors import Tensor

MovementRule = Callable[[Lowering, Op, Tensor], Tensor]

_MOVEMENT_OP_TYPES: set[str] = {"Cast"}


def _register_movement(*op_types: str) -> Callable[[MovementRule], MovementRule]:
    """Register a function that maps the first input's tensor to the output's, for `op_types`."""

    def register_function(move: MovementRule) -> MovementRule:
        @register_rule(*op_types)
        def lower_movement(lowering: Lowering, op: Op) -> None:
            data, result = op.inputs[0], op.outputs[0]
            get_static_shape(result)
            if get_dtype_name(data.dtype) not in ("float32", "int32", "int64"):
                require_8_bit_dtype(data)
            output_tensor = move(lowering, op, lowering.get_tensor(data))
            lowering.define_tensor(result, requantize_tensor(lowering, op, data, output_tensor))

        _MOVEMENT_OP_TYPES.update(op_types)
        return move

    return register_function


def get_non_8_bit_reason(op: Op) -> str | None:
    """Return the reason to decline moving floats or indices, or None.

    The NPU moves them only on their way into or out of the 8-bit part of a model.
    """
    dtype = op.outputs[0].dtype
    if op.type not in _MOVEMENT_OP_TYPES or dtype.itemsize == 1:
        return None
    source: Any = op.node
    while source and source.op_type in _MOVEMENT_OP_TYPES:
        source = source.inputs[0].producer()
    if source and source.op_type in ("ArgMax", "ArgMin") and _has_8_bit_source(source.inputs[0]):
        return None
    if op.type != "Cast" and (
        (source and source.op_type == "DequantizeLinear")
        or _feeds_only_quantize(op.outputs[0].value)
    ):
        return None
    return FLOAT_REASON if dtype.kind == "f" else f"the NPU computes in int8 and uint8, not {dtype}"


def _has_8_bit_source(value: Any) -> bool:
    source = value.producer()
    return bool(value.dtype.itemsize == 1 or (source and source.op_type == "DequantizeLinear"))


def _feeds_only_quantize(value: Any) -> bool:
    """Return whether `value` feeds only QuantizeLinear, possibly through data movement."""
    return bool(value.uses()) and all(
        index == 0
        and (
            node.op_type == "QuantizeLinear"
            or (node.op_type in _MOVEMENT_OP_TYPES and _feeds_only_quantize(node.outputs[0]))
        )
        for node, index in value.uses()
    )


@register_rule("Cast")
def _lower_cast(lowering: Lowering, op: Op) -> None:
    input_dtype = get_dtype_name(op.inputs[0].dtype)
    output_dtype = get_dtype_name(op.outputs[0].dtype)
    is_narrowing = (input_dtype, output_dtype) == ("int64", "int32")
    # PyTorch exports such a Cast after each QuantizeLinear.
    is_identity = input_dtype == output_dtype and output_dtype in ("int8", "uint8")
    require(is_narrowing or is_identity, f"the NPU does not cast {input_dtype} to {output_dtype}")
    data = lowering.get_tensor(op.inputs[0])
    if is_narrowing:  # ArgMax indices fit in the low 32 bits
        data = data[..., None].create_view(lambda array: array.view(np.int32))[..., 0]
    lowering.define_tensor(op.outputs[0], data)


@_register_movement("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze")
def _lower_reshape(lowering: Lowering, op: Op, data: Tensor) -> Tensor:
    return lowering.reshape_tensor(data, get_static_shape(op.outputs[0]))


@_register_movement("Transpose")
def _lower_transpose(lowering: Lowering, op: Op, data: Tensor) -> Tensor:
    return data.transpose(op.attrs.get("perm") or range(len(data.shape))[::-1])


@_register_movement("Slice")
def _lower_slice(lowering: Lowering, op: Op, data: Tensor) -> Tensor:
    starts, bounds = get_parameter(op, "starts", 1), get_parameter(op, "ends", 2)
    axes = get_parameter(op, "axes", 3) or range(len(starts))
    steps = get_parameter(op, "steps", 4) or [1] * len(starts)
    for axis, start, end, step in zip(axes, starts, bounds, steps, strict=True):
        # With a negative step, ONNX clamps `start` to the first element, and Python does not.
        data = data.slice_axis(axis, slice(max(start, -data.shape[axis]), end, step))
    return data


@_register_movement("Gather")
def _lower_gather(lowering: Lowering, op: Op, data: Tensor) -> Tensor:
    axis = op.attrs["axis"] % len(data.shape)
    indices, size = np.ravel(get_parameter(op, "indices", 1)), data.shape[axis]
    require(((-size <= indices) & (indices < size)).all(), "an index is out of range")
    return lowering.reshape_tensor(
        _gather_elements(lowering, data, axis, (indices % size).tolist()),
        get_static_shape(op.outputs[0]),
    )


def _gather_elements(lowering: Lowering, data: Tensor, axis: int, indices: list[int]) -> Tensor:
    """Return the elements at `indices` along `axis`: a view, or a copy per evenly spaced run."""
    runs: list[list[int]] = []
    for index in indices:
        if runs and (len(runs[-1]) == 1 or index - runs[-1][-1] == runs[-1][1] - runs[-1][0]):
            runs[-1].append(index)
        else:
            runs.append([index])
    parts = []
    for run in runs:
        step = run[1] - run[0] if len(run) > 1 else 0
        part = data.slice_axis(axis, slice(run[0], None, step or 1)).slice_axis(
            axis, slice(len(run) if step else 1)
        )
        parts.append(part.broadcast(_replace_size(data.shape, axis, len(run))))
    if len(parts) == 1:
        return parts[0]
    out = Tensor.allocate(_replace_size(data.shape, axis, len(indices)), data.dtype, data.order)
    for part, target in zip(parts, _split_tensor(out, axis, list(map(len, runs))), strict=True):
        lowering.copy_tensor(part, target)
    return out


def _replace_size(shape: tuple[int, ...], axis: int, size: int) -> tuple[int, ...]:
    return (*shape[:axis], size, *shape[axis + 1 :])


def _split_tensor(tensor: Tensor, axis: int, sizes: list[int]) -> list[Tensor]:
    return [
        tensor.slice_axis(axis, slice(*bounds)) for bounds in pairwise(accumulate(sizes, initial=0))
    ]


@_register_movement("Expand")
def _lower_expand(lowering: Lowering, op: Op, data: Tensor) -> Tensor:
    return data.broadcast(get_static_shape(op.outputs[0]))


@_register_movement("Tile")
def _lower_tile(lowering: Lowering, op: Op, data: Tensor) -> Tensor:
    shape = get_static_shape(op.outputs[0])
    interleaved_shape = [
        n
        for output_size, input_size in zip(shape, data.shape, strict=True)
        for n in (output_size // input_size, input_size)
    ]
    return lowering.reshape_tensor(
        data[(None, slice(None)) * len(shape)].broadcast(tuple(interleaved_shape)), shape
    )


@_register_movement("DepthToSpace", "SpaceToDepth")
def _lower_block_rearrangement(lowering: Lowering, op: Op, data: Tensor) -> Tensor:
    out = Tensor.allocate(get_static_shape(op.outputs[0]), data.dtype, (0, 2, 3, 1))
    depth_tensor, space_tensor = (data, out) if op.type == "DepthToSpace" else (out, data)
    block, (batch, _, height, width) = op.attrs["blocksize"], depth_tensor.shape
    if op.attrs.get("mode") == "CRD":
        depth_tensor = lowering.reshape_tensor(
            depth_tensor, (batch, -1, block, block, height, width)
        )
        depth_tensor = depth_tensor.transpose((0, 1, 4, 2, 5, 3))
    else:
        depth_tensor = lowering.reshape_tensor(
            depth_tensor, (batch, block, block, -1, height, width)
        )
        depth_tensor = depth_tensor.transpose((0, 3, 4, 1, 5, 2))
    space_tensor = lowering.reshape_tensor(space_tensor, depth_tensor.shape)
    lowering.copy_tensor(
        *(
            (depth_tensor, space_tensor)
            if op.type == "DepthToSpace"
            else (space_tensor, depth_tensor)
        )
    )
    return out


@_register_movement("Pad")
def _lower_pad(lowering: Lowering, op: Op, data: Tensor) -> Tensor:
    pads, rank, mode = get_parameter(op, "pads", 1), len(data.shape), op.attrs["mode"]
    axes = [axis % rank for axis in get_parameter(op, "axes", 3) or range(rank)]
    borders = []
    for axis, pad_begin, pad_end in zip(axes, pads, pads[len(axes) :], strict=False):
        data = data.slice_axis(
            axis, slice(max(-pad_begin, 0), max(data.shape[axis] + min(pad_end, 0), 0))
        )
        require(data.shape[axis], "it crops all of its input")
        borders.append((axis, max(pad_begin, 0), max(pad_end, 0)))
    if mode != "constant":
        require(mode in ("edge", "reflect", "wrap"), f"the NPU has no padding mode {mode!r}")
        for axis, *widths in borders:
            indices = np.pad(np.arange(data.shape[axis]), widths, mode)
            data = _gather_elements(lowering, data, axis, indices.tolist())
        return data
    inner = out = Tensor.allocate(get_static_shape(op.outputs[0]), data.dtype, data.order)
    fill_value = Tensor.from_constant(_get_fill_value(op), data.dtype)
    for axis, pad_begin, pad_end in borders:
        start, inner, end = _split_tensor(inner, axis, [pad_begin, data.shape[axis], pad_end])
        lowering.copy_tensor(fill_value, start)
        lowering.copy_tensor(fill_value, end)
    lowering.copy_tensor(data, inner)
    return out


def _get_fill_value(op: Op) -> Any:
    """Return Pad's constant in the input's quantization."""
    value = np.asarray(get_parameter(op, "constant_value", 2) or 0).item()
    params = op.inputs[0].quant
    if params is None:
        return value
    input_quant, output_quant = get_quantization(op.inputs[0]), get_quantization(op.outputs[0])
    require(np.isfinite(value), "its constant is not finite")
    stored = params.quantize([value]).item()
    is_representable = (
        abs((stored - input_quant.zero_point) * input_quant.scale - value) <= output_quant.scale / 2
    )
    require(
        input_quant == output_quant or is_representable,
        "its constant is not representable in its input's quantization",
    )
    return stored


@register_rule("Concat")
def _lower_concat(lowering: Lowering, op: Op) -> None:
    operands = [operand for operand in op.inputs if operand.desc.element_count != 0]
    for operand in (*op.outputs, *operands):
        require_8_bit_dtype(operand)
    get_static_shape(op.outputs[0])
    parts, axis = [lowering.get_tensor(operand) for operand in operands], op.attrs["axis"]
    out = lowering.create_tensor(op.outputs[0], max(parts, key=lambda part: part.array.size).order)
    targets = _split_tensor(out, axis, [part.shape[axis] for part in parts])
    for operand, part, target in zip(operands, parts, targets, strict=True):
        requantize_tensor(lowering, op, operand, part, out=target)


@register_rule("Split")
def _lower_split(lowering: Lowering, op: Op) -> None:
    data, axis = op.inputs[0], op.attrs["axis"]
    require_8_bit_dtype(data)
    require(all(op.outputs), "one of its outputs has no name")
    parts = _split_tensor(
        lowering.get_tensor(data), axis, [get_static_shape(out)[axis] for out in op.outputs]
    )
    for index, (result, part) in enumerate(zip(op.outputs, parts, strict=True)):
        if result.dtype.itemsize == 1:  # a group's unused outputs stay float
            lowering.define_tensor(result, requantize_tensor(lowering, op, data, part, index))
