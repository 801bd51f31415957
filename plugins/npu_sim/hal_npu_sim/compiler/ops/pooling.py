"""Pooling, reductions, ArgMax, ArgMin and Softmax."""

from collections.abc import Sequence
from math import prod

import numpy as np

from hal.plugin import Array, Op, WindowAxis
from hal_npu_sim import commands as isa
from hal_npu_sim.compiler import tflite_kernels
from hal_npu_sim.compiler.lowering import (
    Lowering,
    create_scale,
    get_io_quantization,
    get_output_stage,
    get_parameter,
    get_quantization,
    is_from_tflite,
    register_rule,
    require,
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
from hal_npu_sim.fixed_point import Scale

_MAX_SUM_TERMS = 2**31 // 256
_REDUCTIONS: dict[str, isa.Reduction] = {
    "GlobalAveragePool": "sum",
    "GlobalMaxPool": "max",
    "ReduceMax": "max",
    "ReduceMean": "sum",
    "ReduceMin": "min",
    "ReduceSum": "sum",
}


@register_rule("MaxPool", "AveragePool")
def _lower_pool(lowering: Lowering, op: Op) -> None:
    require(len(op.outputs) == 1, "the NPU does not support the Indices output")
    is_average = op.type == "AveragePool"
    input_quant, output_quant = get_io_quantization(op, allow_raw=not op.quantized)
    image, out = view_as_image(lowering.get_tensor(op.inputs[0])), create_output_image(lowering, op)
    window_axes = get_window_axes(op, op.attrs["kernel_shape"])
    window = create_window(*window_axes)
    require(prod(window.size) < _MAX_SUM_TERMS, "its window is too large")
    reads = [Access(image, 0, *map(create_index_map, window_axes, (1, 2)), 3)]
    for axis, window_axis in enumerate(window_axes, 1):
        includes_padding = bool(op.attrs.get("count_include_pad"))
        counts = _count_window_elements(
            window_axis, image.shape[axis], out.shape[axis], includes_padding
        )
        require(counts.all(), "one of its windows contains only padding")
        is_ambiguous = (
            includes_padding and window_axis.dilation > 1 and counts.min() < window_axis.kernel_size
        )
        require(
            not is_ambiguous, "ONNX and its runtimes differ on dilated windows past the padding"
        )
        if is_average:
            reads.append(Access(Tensor.from_constant(counts, np.int32), axis))
    zero_point = input_quant.zero_point
    output = get_output_stage(op)
    scale = create_scale(input_quant.scale / output_quant.scale)
    if is_from_tflite(op) and input_quant == output_quant:
        # TFLite rounds the mean of the stored integers
        zero_point, output = 0, output._replace(zero=0)
    operation = isa.Pool("average" if is_average else "max", window, zero_point, scale, output)
    lowering.add_task(operation, reads, out)


def _count_window_elements(
    axis: WindowAxis, input_size: int, output_size: int, includes_padding: bool
) -> Array:
    """Count the elements in each window along one axis, with or without the padding."""
    indices = (
        np.arange(output_size)[:, None] * axis.stride + np.arange(axis.kernel_size) * axis.dilation
    )
    low, high = axis.pad_begin, axis.pad_begin + input_size
    is_counted = (
        indices < high + axis.pad_end if includes_padding else (low <= indices) & (indices < high)
    )
    counts: Array = is_counted.sum(1)
    return counts


@register_rule(*_REDUCTIONS)
def _lower_reduce(lowering: Lowering, op: Op) -> None:
    function = _REDUCTIONS[op.type]
    allow_raw = not op.quantized and function != "sum"
    input_quant, output_quant = get_io_quantization(op, allow_raw=allow_raw)
    data = lowering.get_tensor(op.inputs[0])
    rank = len(data.shape)
    if op.type.startswith("Global"):
        axes: Sequence[int] = range(2, rank)
    else:
        axes = get_parameter(op, "axes", 1) or (
            [] if op.attrs.get("noop_with_empty_axes") else range(rank)
        )
    data, out = _move_reduced_axes_last(lowering, op, data, sorted({axis % rank for axis in axes}))
    reduced_shape = data.shape[len(out.shape) :]
    count, factor = prod(reduced_shape), create_scale(input_quant.scale / output_quant.scale)
    require(
        function != "sum" or count < _MAX_SUM_TERMS,
        "its sums could overflow the int32 accumulators",
    )
    if op.type in ("GlobalAveragePool", "ReduceMean"):
        factor = _divide_scale(factor, count)
    operation = isa.Reduce(function, input_quant.zero_point, factor, get_output_stage(op))
    lowering.add_task(operation, [Access(data, *range(rank))], out, reduced_shape=reduced_shape)


def _divide_scale(factor: Scale, count: int) -> Scale:
    """Return `factor / count`, truncated as in TFLite's MEAN."""
    bits = min(count.bit_length() - 1, 31 + factor.exponent)
    return Scale((factor.multiplier << bits) // count, factor.exponent - bits)


def _move_reduced_axes_last(
    lowering: Lowering, op: Op, data: Tensor, axes: Sequence[int]
) -> tuple[Tensor, Tensor]:
    """Return `data` with `axes` moved last, and a new output tensor without them."""
    output_axes = [axis for axis in range(len(data.shape)) if axis not in axes]
    out = lowering.reshape_tensor(
        lowering.create_tensor(op.outputs[0]), [data.shape[axis] for axis in output_axes]
    )
    return data.transpose((*output_axes, *axes)), out


@register_rule("ArgMax", "ArgMin")
def _lower_arg_extremum(lowering: Lowering, op: Op) -> None:
    get_quantization(op.inputs[0], allow_raw=True)
    data = lowering.get_tensor(op.inputs[0])
    data, out = _move_reduced_axes_last(lowering, op, data, [op.attrs["axis"] % len(data.shape)])
    selects_last = bool(op.attrs.get("select_last_index"))
    operation = isa.Search("argmax" if op.type == "ArgMax" else "argmin", selects_last)
    lowering.add_task(operation, [Access(data, *range(len(out.shape)), None)], out)


@register_rule("Softmax")
def _lower_softmax(lowering: Lowering, op: Op) -> None:
    input_quant, output_quant = get_io_quantization(op)
    data = lowering.get_tensor(op.inputs[0])
    rank = len(data.shape)
    axis = op.attrs["axis"] % rank
    axes = [axis] if op.opset >= 13 else list(range(axis, rank))  # earlier opsets flatten
    order = [other for other in data.order if other not in axes] + axes
    shape = (-1, prod(data.shape[axis] for axis in axes))
    rows, out = (
        lowering.reshape_tensor(tensor.transpose(order), shape)
        for tensor in (data, lowering.create_tensor(op.outputs[0], order))
    )
    if is_from_tflite(op) and output_quant.scale == 1 / 256:
        table, sum_shift = tflite_kernels.compute_softmax_table(input_quant.scale), 12
    else:
        table, sum_shift = np.rint(np.exp(-input_quant.scale * np.arange(256)) * (2**31 - 1)), 0
    operation = isa.Softmax(sum_shift, create_scale(1 / output_quant.scale), get_output_stage(op))
    reads = [Access(rows, 0, 1), Access(Tensor.from_constant(table, np.int32), None)]
    lowering.add_task(operation, reads, out, unsplit_rank=1)
