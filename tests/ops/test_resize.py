"""Resize coordinates, against the formulas of the ONNX specification in exact arithmetic."""

import math
from fractions import Fraction
from itertools import product

import numpy as np
import pytest

from hal.plugin import compute_nearest_indices, compute_source_coordinates

HALF, ROI = Fraction(1, 2), (Fraction(1, 4), Fraction(9, 8))
MODES = [
    "align_corners",
    "asymmetric",
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "tf_crop_and_resize",
    "tf_half_pixel_for_nn",
]
ROUNDINGS = {
    "floor": math.floor,
    "ceil": math.ceil,
    "round_prefer_floor": lambda x: math.ceil(x - HALF),
    "round_prefer_ceil": lambda x: math.floor(x + HALF),
}


def compute_exact_coordinate(mode, index, input_size, output_size, scale):
    half_pixel, last_index = (index + HALF) / scale - HALF, input_size - 1
    fraction = Fraction(index, output_size - 1) if output_size > 1 else HALF
    return {
        "align_corners": fraction * last_index if output_size > 1 else 0,
        "asymmetric": index / scale,
        "half_pixel": half_pixel,
        "half_pixel_symmetric": input_size * HALF * (1 - output_size / (input_size * scale))
        + half_pixel,
        "pytorch_half_pixel": half_pixel if output_size > 1 else 0,
        "tf_crop_and_resize": (ROI[0] + fraction * (ROI[1] - ROI[0])) * last_index,
        "tf_half_pixel_for_nn": (index + HALF) / scale,
    }[mode]


@pytest.mark.parametrize("mode", MODES)
def test_coordinates_and_ties_match_exact_arithmetic(mode):
    sizes = [(old, new, None) for old, new in product(range(1, 15), repeat=2)]
    sizes += [(old, int(old * scale), scale) for old in (3, 7) for scale in (0.625, 1.25, 2.5)]
    for input_size, output_size, scale in sizes:
        exact_scale = Fraction(scale or Fraction(output_size, input_size))
        expected = [
            compute_exact_coordinate(mode, index, input_size, output_size, exact_scale)
            for index in range(output_size)
        ]
        roi = list(map(float, ROI))
        actual = compute_source_coordinates(mode, input_size, output_size, scale, roi)
        np.testing.assert_allclose(actual, np.array(expected, float), rtol=0, atol=1e-9)
        for nearest_mode, round_exactly in ROUNDINGS.items():
            indices = [min(max(round_exactly(x), 0), input_size - 1) for x in expected]
            assert compute_nearest_indices(actual, nearest_mode, input_size).tolist() == indices


def test_unknown_modes_are_rejected():
    with pytest.raises(ValueError, match="coordinate_transformation_mode 'centered'"):
        compute_source_coordinates("centered", 2, 4)
    with pytest.raises(ValueError, match="nearest_mode 'up'"):
        compute_nearest_indices(np.zeros(1), "up", 2)


@pytest.mark.parametrize("scale", [None, 0.7])
def test_ties_are_exact_on_a_long_axis(scale):
    input_size, output_size = 10_000_000, 7_000_000
    coordinates = compute_source_coordinates("half_pixel", input_size, output_size, scale)
    actual = compute_nearest_indices(coordinates, "round_prefer_floor", input_size)
    expected = ((2 * np.arange(output_size) + 1) * input_size - 1) // (2 * output_size)
    assert np.array_equal(actual, expected)
