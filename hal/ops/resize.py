"""The input coordinates that ONNX's Resize samples along one axis.

Backends share this module. The numpy kernels must not use it: they compute the conformance kit's
expected values, which have to expose an error made here.
"""

from collections.abc import Callable, Sequence

import numpy as np

from hal.descriptors import Array

_COORDINATE_DECIMALS = 9
"""Coordinates are rounded so that float64 error cannot move an exact integer or an exact tie."""

_NEAREST_MODES: dict[str, Callable[[Array], Array]] = {
    "round_prefer_floor": lambda coordinates: np.ceil(coordinates - 0.5),
    "round_prefer_ceil": lambda coordinates: np.floor(coordinates + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


def compute_source_coordinates(
    mode: str,
    input_size: int,
    output_size: int,
    scale: float | None = None,
    roi: Sequence[float] = (0.0, 1.0),
) -> Array:
    """Return the float64 input coordinate of each output index. It may lie outside the input.

    `mode` is the `coordinate_transformation_mode`. `scale` defaults to `output_size / input_size`;
    pass the node's own if it has `scales` or keeps the aspect ratio. `roi` is the (start, end) pair
    of this axis, which only "tf_crop_and_resize" reads.
    """
    if not input_size or not output_size:
        return np.zeros(output_size)
    # Dividing by a rounded ratio would move the ties on a long axis, so multiply first.
    if scale is None or scale == output_size / input_size:
        numerator, denominator = input_size, float(output_size)
    else:
        numerator, denominator = 1, scale
    indices = np.arange(output_size, dtype=np.float64)
    match mode:
        case "pytorch_half_pixel" if output_size == 1:
            coordinates = indices
        case "half_pixel" | "pytorch_half_pixel":
            coordinates = (indices + 0.5) * numerator / denominator - 0.5
        case "half_pixel_symmetric":
            offset = (input_size - output_size * numerator / denominator) / 2
            coordinates = offset + (indices + 0.5) * numerator / denominator - 0.5
        case "tf_half_pixel_for_nn":
            coordinates = (indices + 0.5) * numerator / denominator
        case "asymmetric":
            coordinates = indices * numerator / denominator
        case "align_corners":
            coordinates = indices * (input_size - 1) / max(output_size - 1, 1)
        case "tf_crop_and_resize":
            start, end = roi
            fractions = indices / (output_size - 1) if output_size > 1 else indices + 0.5
            coordinates = (start + fractions * (end - start)) * (input_size - 1)
        case _:
            raise ValueError(f"unknown coordinate_transformation_mode {mode!r}")
    return np.round(coordinates, _COORDINATE_DECIMALS)


def compute_nearest_indices(coordinates: Array, nearest_mode: str, input_size: int) -> Array:
    """Round `coordinates` by `nearest_mode` to int64 indices in `range(input_size)`."""
    if nearest_mode not in _NEAREST_MODES:
        raise ValueError(f"unknown nearest_mode {nearest_mode!r}")
    return _NEAREST_MODES[nearest_mode](coordinates).clip(0, input_size - 1).astype(np.int64)
