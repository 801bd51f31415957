"""Image resampling."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
import onnx_ir as ir

from hal.ops.resize import compute_nearest_indices, compute_source_coordinates
from hal.webnn.arguments import (
    Ints,
    Shape,
    check_enum,
    parse_axes,
    parse_finite_number,
    parse_integers,
    parse_list,
)
from hal.webnn.datatypes import BYTE_TYPES, FLOAT_TYPES, validate_shape
from hal.webnn.emitter import Emitter, NodeInput, invert_permutation
from hal.webnn.errors import ValidationError
from hal.webnn.operand import MLOperand
from hal.webnn.operators.base import BuilderBase, define_operator
from hal.webnn.operators.specs import OperandSpec

MLInterpolationMode = Literal["nearest-neighbor", "linear"]


def _scale_size(size: int, scale: float) -> int:
    """Return floor(size * scale), with `scale` in float32 as specified: 10 * 0.7 is 6."""
    return int(min(size * float(np.float32(min(scale, 2**31))), 2**31))


def _emit_resize(emitter: Emitter, x: NodeInput, shape: Shape, axes: Ints, mode: str) -> ir.Value:
    permutation = sorted(range(4), key=axes.__contains__)  # backends resize the last two axes
    sizes = [shape[axis] for axis in permutation]
    resized = emitter.add(
        "Resize", emitter.add_transpose(x, permutation), None, None, sizes, mode=mode
    )
    return emitter.add_transpose(resized, invert_permutation(permutation))


def _emit_nearest(emitter: Emitter, input: MLOperand, shape: Shape, axes: Ints) -> ir.Value:
    if all(shape[axis] % input.shape[axis] == 0 for axis in axes):
        return _emit_resize(emitter, input, shape, axes, "nearest")
    # A sample can lie exactly between two pixels, where a backend's floating-point error decides
    # which one Resize selects. Gather precomputed indices instead.
    value = emitter.convert_input(input)
    for axis in axes:
        coordinates = compute_source_coordinates("half_pixel", input.shape[axis], shape[axis])
        indices = compute_nearest_indices(coordinates, "round_prefer_floor", input.shape[axis])
        value = emitter.add("Gather", value, indices, axis=axis)
    return value


def _emit_linear(emitter: Emitter, input: MLOperand, shape: Shape, axes: Ints) -> ir.Value:
    if input.data_type in FLOAT_TYPES:
        return _emit_resize(emitter, input, shape, axes, "linear")
    # Backends round integer results differently, so interpolate in float32 and round explicitly.
    resized = _emit_resize(emitter, emitter.cast_to_float32(input), shape, axes, "linear")
    return emitter.add_cast(emitter.add_elementwise("Round", resized), "float32", input.data_type)


class ResamplingOperators(BuilderBase):
    @define_operator(input=OperandSpec((*FLOAT_TYPES, *BYTE_TYPES), 4))
    def resample2d(
        self,
        input: MLOperand,
        *,
        mode: MLInterpolationMode = "nearest-neighbor",
        scales: Sequence[float] = (1, 1),
        sizes: Ints | None = None,
        axes: Ints = (2, 3),
        label: str = "",
    ) -> MLOperand:
        """Resize two `axes` of the input, sampling at pixel centers. `sizes` overrides `scales`."""
        check_enum("mode", mode, MLInterpolationMode)
        axes = parse_axes(axes, 4, length=2)
        factors = [
            parse_finite_number("each item of scales", scale)
            for scale in parse_list("scales", scales, 2)
        ]
        if min(factors) <= 0:
            raise ValidationError(f"scales must be positive, not {factors}")
        if sizes is None:
            sizes = [_scale_size(input.shape[a], f) for a, f in zip(axes, factors, strict=True)]
        new_sizes = dict(zip(axes, parse_integers("sizes", sizes, 2), strict=True))
        output_sizes = (new_sizes.get(axis, size) for axis, size in enumerate(input.shape))
        shape = validate_shape(output_sizes, "the output shape")
        emit = _emit_linear if mode == "linear" else _emit_nearest
        return self._create_result(emit(self._emitter, input, shape, axes), input, shape)
