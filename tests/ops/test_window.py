"""Window geometry, against brute-force enumeration and the independent numpy kernels."""

import math
from itertools import product

import numpy as np
import pytest

from hal.ops.kernels.convolution import compute_conv_transpose
from hal.ops.kernels.windows import Window
from hal.plugin import (
    WindowAxis,
    create_window_attributes,
    read_window_axes,
    resolve_transposed_window_axes,
    resolve_window_axes,
)

AXES = [WindowAxis(*fields) for fields in product((1, 2, 3), (1, 2, 4), (1, 2), (0, 1), (0, 1, 2))]
INPUT_SIZES = range(5, 10)


def test_output_sizes_match_enumerated_windows():
    for axis, size in product(AXES, INPUT_SIZES):
        starts = range(-axis.pad_begin, size + 20, axis.stride)
        last_taps = [start + (axis.kernel_size - 1) * axis.dilation for start in starts]
        contained = [tap for tap in last_taps if tap < size + axis.pad_end]
        assert axis.compute_output_size(size) == len(contained)
        is_remainder_left = contained[-1] < size + axis.pad_end - 1
        assert axis.count_windows(size, round_up=True) == len(contained) + is_remainder_left


def test_ceil_mode_matches_kernels():
    for axis, size in product(AXES, INPUT_SIZES):
        fields = [axis.kernel_size], [axis.stride], [axis.dilation], [axis.pad_begin, axis.pad_end]
        (expected,) = Window([size], *fields, ceil_mode=1).output_shape
        assert axis.compute_output_size(size, ceil_mode=True) == expected
        if axis.pad_end < axis.extent:
            assert axis.pad_for_ceil_mode().compute_output_size(size) == expected


@pytest.mark.parametrize("auto_pad", ["SAME_UPPER", "SAME_LOWER"])
def test_same_padding_matches_kernels(auto_pad):
    for axis, size in product(AXES, range(1, 10)):
        steps = {"strides": [axis.stride], "dilations": [axis.dilation], "auto_pad": auto_pad}
        (resolved,) = resolve_window_axes(steps, [size], [axis.kernel_size])
        expected = Window([size], [axis.kernel_size], **steps)
        assert (resolved.pad_begin, resolved.pad_end) == (*expected.pads_begin, *expected.pads_end)
        assert resolved.compute_output_size(size) == math.ceil(size / axis.stride)


@pytest.mark.parametrize(
    "implicit",
    [
        {"auto_pad": "SAME_UPPER"},
        {"auto_pad": "SAME_LOWER"},
        {"auto_pad": "SAME_UPPER", "output_shape": [7]},
        {"output_shape": [7]},
        {"output_shape": [1, 1, 8]},
        {"pads": [1, 0]},
    ],
    ids=str,
)
def test_resolved_transposed_padding_gives_the_same_output(implicit):
    x = np.arange(1.0, 5.0).reshape(1, 1, 4)
    for kernel_size, stride, dilation, extra in product((1, 2, 3), (2, 3), (1, 2), (0, 1)):
        weights = 10.0 ** np.arange(kernel_size).reshape(1, 1, -1)
        attributes = {"strides": [stride], "dilations": [dilation], "output_padding": [extra]}
        expected = compute_conv_transpose(x, weights, **attributes, **implicit)
        (axis,) = resolve_transposed_window_axes(attributes | implicit, [4], [kernel_size])
        explicit = create_window_attributes([axis])
        del explicit["kernel_shape"]
        np.testing.assert_array_equal(compute_conv_transpose(x, weights, **explicit), expected)
        assert axis.compute_transposed_output_size(4) == expected.shape[-1]


def test_attributes_round_trip():
    attributes = {"kernel_shape": [3, 2], "pads": [1, 2, 3, 4], "strides": [2, 1]}
    axes = read_window_axes(attributes)
    assert axes == [WindowAxis(3, 2, 1, 1, 3), WindowAxis(2, 1, 1, 2, 4)]
    assert create_window_attributes(axes) == attributes | {"dilations": [1, 1]}
    assert resolve_window_axes(attributes | {"auto_pad": "NOTSET"}, [9, 9]) == axes
