"""Nearest-neighbor and bilinear resizing."""

import numpy as np

from hal.plugin import Array, Op, compute_nearest_indices, compute_source_coordinates
from hal_npu_sim import commands as isa
from hal_npu_sim.commands import FRACTION_BITS
from hal_npu_sim.compiler import tflite_kernels
from hal_npu_sim.compiler.lowering import (
    Lowering,
    create_scale,
    get_io_quantization,
    get_output_stage,
    get_parameter,
    get_static_shape,
    is_from_tflite,
    register_rule,
    require,
)
from hal_npu_sim.compiler.tasks import Access, TableIndexMap
from hal_npu_sim.compiler.tensors import Tensor

_TRANSFORMATIONS = (
    "align_corners",
    "asymmetric",
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
)


@register_rule("Resize")
def _lower_resize(lowering: Lowering, op: Op) -> None:
    attrs, is_linear = op.attrs, op.attrs["mode"] == "linear"
    allow_raw = not op.quantized and not is_linear
    input_quant, output_quant = get_io_quantization(op, allow_raw=allow_raw)
    require(
        attrs["mode"] != "cubic" and not attrs.get("antialias"),
        "the NPU resizes by nearest neighbor, or linearly without antialiasing",
    )
    require(
        attrs.get("keep_aspect_ratio_policy", "stretch") == "stretch",
        "the NPU supports only keep_aspect_ratio_policy='stretch'",
    )
    mode = attrs["coordinate_transformation_mode"]
    require(mode in _TRANSFORMATIONS, f"the NPU has no coordinate transformation {mode!r}")
    data, shape = lowering.get_tensor(op.inputs[0]), get_static_shape(op.outputs[0])
    factors = [
        output_size / input_size for output_size, input_size in zip(shape, data.shape, strict=True)
    ]
    for axis, factor in zip(
        attrs.get("axes") or range(len(shape)), get_parameter(op, "scales", 2) or (), strict=False
    ):
        factors[axis] = factor
    resized_axes = [axis for axis, factor in enumerate(factors) if factor != 1]
    require(
        len(resized_axes) <= 2 and len(shape) <= 4, "the NPU resizes at most 2 axes, up to rank 4"
    )
    # Arrange the axes as [batch, height, width, channel], adding axes of size 1 up to rank 4.
    new_axes = (None,) * (4 - len(shape))
    other_axes = [axis for axis in data[..., *new_axes].order if axis not in resized_axes]
    order = [other_axes[0], *other_axes[1:-1], *resized_axes, other_axes[-1]]
    image = data[..., *new_axes].transpose(order)
    result = lowering.create_tensor(op.outputs[0], [axis for axis in order if axis < len(shape)])
    out = result[..., *new_axes].transpose(order)
    # TFLite interpolates the stored integers, without subtracting the zero point.
    uses_raw_integers = is_from_tflite(op) and input_quant == output_quant
    in_float = uses_raw_integers and is_linear and output_quant.dtype == np.uint8
    rows, cols = (
        _create_interpolation_table(
            op, image.shape[i], out.shape[i], [*factors, 1, 1, 1][order[i]], in_float
        )
        for i in (1, 2)
    )
    reads = [Access(image, 0, TableIndexMap(1, *rows[:2]), TableIndexMap(2, *cols[:2]), 3)]
    reads += (
        Access(Tensor.from_constant(table, np.int32), None, i)
        for i, table in ((1, rows), (2, cols))
    )
    zero_point, output = input_quant.zero_point, get_output_stage(op)
    if uses_raw_integers:
        zero_point, output = 0, output._replace(zero=0)
    scale = create_scale(input_quant.scale / output_quant.scale)
    lowering.add_task(isa.Resize(zero_point, scale, output, in_float), reads, out)


def _create_interpolation_table(
    op: Op, input_size: int, output_size: int, factor: float, in_float: bool
) -> Array:
    """Return the table of `isa.Resize` for one axis."""
    mode, is_linear = op.attrs["coordinate_transformation_mode"], op.attrs["mode"] == "linear"
    if factor == 1:
        coordinates = np.arange(output_size, dtype=np.float64)
    elif is_from_tflite(op):
        coordinates = tflite_kernels.compute_resize_coordinates(
            input_size, output_size, mode, is_linear, op.outputs[0].dtype
        )
    else:
        coordinates = compute_source_coordinates(mode, input_size, output_size, factor)
        if not is_linear:
            coordinates = compute_nearest_indices(coordinates, op.attrs["nearest_mode"], input_size)
    clamped = coordinates.clip(0, input_size - 1)
    lower = np.floor(clamped)
    if in_float:  # past the edge both indices are equal, but the weights still affect rounding
        weights = (coordinates - lower).astype(np.float32).view(np.int32)
    else:
        weights = np.rint((clamped - lower) * 2**FRACTION_BITS)
    return np.array([lower, np.ceil(clamped), weights], np.int64)
