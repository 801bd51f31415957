"""The commands that dominate run time, compiled by numba.

int8 and uint8 data both arrive as uint8, with an `encoding` (sign_flip, zero_point) such that
`(byte ^ sign_flip) - zero_point` is the value minus its zero point. Each kernel therefore has one
signature, which numba compiles once and caches on disk. The kernels do not check bounds: `binding`
validates the regions.
"""

import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, get_args

import numba
import numpy as np
from numba.extending import register_jitable

from hal.plugin import Array
from hal_npu_sim import fixed_point
from hal_npu_sim.commands import HEADROOM_BITS, Function, Pair, Shape
from hal_npu_sim.fixed_point import compute_double_reciprocal, multiply_q31, rescale, round_shift
from hal_npu_sim.machine import lanes
from hal_npu_sim.machine.lanes import (
    WIDTH,
    load_lanes,
    max_lanes,
    min_lanes,
    store_lanes,
    to_lanes32,
    to_lanes64,
)

_ADD, _SUB, _MAX, _MIN, _MUL, _PRELU = range(len(get_args(Function)))
_PIXELS_PER_TILE = 6
"""The number of pixels that share one load of weights, limited by AVX2's register count."""
_PIXELS_PER_BLOCK = 8 * _PIXELS_PER_TILE

_register_inline = register_jitable(forceinline=True)
for _function in (multiply_q31, rescale, round_shift, compute_double_reciprocal):
    _register_inline(_function)

_DEPENDENCY_CHECKSUM = zlib.crc32(
    b"".join(Path(str(m.__file__)).read_bytes() for m in (fixed_point, lanes))
)


def _compile_kernel(
    array_types: str, *tuple_lengths: int
) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Return a decorator that compiles for `array_types`, followed by tuples of integers."""
    signature = f"void({', '.join([array_types, *(f'UniTuple(i8, {n})' for n in tuple_lengths)])})"

    def decorate(function: Callable[..., None]) -> Any:
        function.__qualname__ += (
            f"_{_DEPENDENCY_CHECKSUM:x}"  # numba's cache watches only this file
        )
        options: dict[str, Any] = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}
        try:
            return numba.njit(signature, cache=True, **options)(function)
        except (RuntimeError, OSError):  # no cache directory is writable
            return numba.njit(signature, **options)(function)

    return decorate


@_register_inline
def _subtract_zero_point(data: Any, encoding: Pair) -> Any:
    return (data ^ encoding[0]) - encoding[1]


@_register_inline
def _apply_output_stage(value: Any, output: Shape) -> Any:
    return min_lanes(max_lanes(value + output[0], output[1]), output[2])


@_register_inline
def _load_channel_parameters(table: Array, channel: int, sign_flip: int) -> Any:
    """Load the biases, multipliers, exponents and weight encoding, starting at `channel`."""
    packed = load_lanes(table, (2, channel))
    # Lanes past the table's end hold arbitrary values, and an oversized shift is undefined in LLVM.
    exponent = to_lanes64(min_lanes(max_lanes(packed >> 8, -31), 30))
    encoding = (sign_flip, (packed & 255) ^ sign_flip)
    return (
        to_lanes64(load_lanes(table, (0, channel))),
        to_lanes64(load_lanes(table, (1, channel))),
        exponent,
        encoding,
    )


@_compile_kernel("u1[:,:,:,:], u1[:,::1], i4[:,:], u1[:,:,:,:], i4[:,::1]", 8, 3, 3, 3)
def run_matrix(
    image: Array,
    weights: Array,
    table: Array,
    out: Array,
    partial: Array,
    window: Shape,
    encoding: Any,
    output: Shape,
    flags: Shape,
) -> None:
    """Convolve blocks of pixels, each as a matrix product of their patches and the weights."""
    height, width, row_stride, col_stride, row_dilation, col_dilation, top, left = window
    is_first, is_last, rounds_once = flags
    depth, channel_count = weights.shape
    pixel_count = out.shape[0] * out.shape[1] * out.shape[2]
    patches = np.empty((_PIXELS_PER_BLOCK, depth + WIDTH), np.int32)
    pixel_indices = np.empty((_PIXELS_PER_BLOCK, 3), np.intp)
    sums = np.empty((_PIXELS_PER_BLOCK, WIDTH), np.int32)
    batch = row = col = 0
    for start in range(0, pixel_count, _PIXELS_PER_BLOCK):
        block_size = min(_PIXELS_PER_BLOCK, pixel_count - start)
        for p in range(block_size):
            pixel_indices[p, 0], pixel_indices[p, 1], pixel_indices[p, 2] = batch, row, col
            for i in range(height):
                y = top + row * row_stride + i * row_dilation
                for j in range(width):
                    x = left + col * col_stride + j * col_dilation
                    is_in_bounds = 0 <= y < image.shape[1] and 0 <= x < image.shape[2]
                    tap = (i * width + j) * image.shape[3]
                    for c in range(0, image.shape[3], WIDTH):  # the next tap overwrites any excess
                        values = to_lanes32(0)
                        if is_in_bounds:
                            values = _subtract_zero_point(
                                load_lanes(image, (batch, y, x, c)), encoding
                            )
                        store_lanes(patches, (p, tap + c), values, WIDTH)
            col += 1
            if col == out.shape[2]:
                row, col = row + 1, 0
                if row == out.shape[1]:
                    batch, row = batch + 1, 0
        for n in range(0, channel_count, WIDTH):
            bias, multiplier, exponent, weight_encoding = _load_channel_parameters(
                table, n, encoding[2]
            )
            for p in range(0, block_size, _PIXELS_PER_TILE):
                s0 = s1 = s2 = s3 = s4 = s5 = to_lanes32(0)
                for k in range(depth):
                    w = _subtract_zero_point(load_lanes(weights, (k, n)), weight_encoding)
                    s0 = s0 + w * patches[p, k]
                    s1 = s1 + w * patches[p + 1, k]
                    s2 = s2 + w * patches[p + 2, k]
                    s3 = s3 + w * patches[p + 3, k]
                    s4 = s4 + w * patches[p + 4, k]
                    s5 = s5 + w * patches[p + 5, k]
                store_lanes(sums, (p, 0), s0, WIDTH)
                store_lanes(sums, (p + 1, 0), s1, WIDTH)
                store_lanes(sums, (p + 2, 0), s2, WIDTH)
                store_lanes(sums, (p + 3, 0), s3, WIDTH)
                store_lanes(sums, (p + 4, 0), s4, WIDTH)
                store_lanes(sums, (p + 5, 0), s5, WIDTH)
            for p in range(block_size):
                total = load_lanes(sums, (p, 0))
                if not is_first:
                    total = total + load_lanes(partial, (start + p, n))
                if is_last:
                    if rounds_once:
                        value = round_shift((total + bias) * multiplier, 31 - exponent)
                    else:
                        value = rescale(total + bias, multiplier, exponent)
                    result = _apply_output_stage(value, output)
                    store_lanes(
                        out,
                        (pixel_indices[p, 0], pixel_indices[p, 1], pixel_indices[p, 2], n),
                        result,
                        channel_count - n,
                    )
                else:
                    store_lanes(partial, (start + p, n), total, channel_count - n)


@_compile_kernel("u1[:,:,:,:], u1[:,::1], i4[:,:], u1[:,:,:,:]", 8, 3, 3)
def run_depthwise(
    image: Array,
    weights: Array,
    table: Array,
    out: Array,
    window: Shape,
    encoding: Any,
    output: Shape,
) -> None:
    height, width, row_stride, col_stride, row_dilation, col_dilation, top, left = window
    taps = np.empty((height * width, WIDTH), np.int32)
    for c in range(0, out.shape[3], WIDTH):
        bias, multiplier, exponent, weight_encoding = _load_channel_parameters(
            table, c, encoding[2]
        )
        for tap in range(height * width):
            store_lanes(
                taps,
                (tap, 0),
                _subtract_zero_point(load_lanes(weights, (tap, c)), weight_encoding),
                WIDTH,
            )
        for batch, row, col in np.ndindex(out.shape[:3]):
            total = to_lanes32(0)
            for i in range(height):
                y = top + row * row_stride + i * row_dilation
                if 0 <= y < image.shape[1]:
                    for j in range(width):
                        x = left + col * col_stride + j * col_dilation
                        if 0 <= x < image.shape[2]:
                            values = _subtract_zero_point(
                                load_lanes(image, (batch, y, x, c)), encoding
                            )
                            total = total + values * load_lanes(taps, (i * width + j, 0))
            result = _apply_output_stage(rescale(total + bias, multiplier, exponent), output)
            store_lanes(out, (batch, row, col, c), result, out.shape[3] - c)


@_compile_kernel("u1[:,:,:,:], i4[:], i4[:], u1[:,:,:,:]", 8, 2, 3, 3)
def run_pool(
    image: Array,
    row_divisors: Array,
    col_divisors: Array,
    out: Array,
    window: Shape,
    encoding: Pair,
    output: Shape,
    settings: Shape,
) -> None:
    height, width, row_stride, col_stride, row_dilation, col_dilation, top, left = window
    is_average, multiplier, exponent = settings
    for batch, row, col in np.ndindex(out.shape[:3]):
        for c in range(0, out.shape[3], WIDTH):
            total = to_lanes32(0 if is_average else -(1 << 30))
            for i in range(height):
                y = top + row * row_stride + i * row_dilation
                for j in range(width):
                    x = left + col * col_stride + j * col_dilation
                    if 0 <= y < image.shape[1] and 0 <= x < image.shape[2]:
                        values = _subtract_zero_point(load_lanes(image, (batch, y, x, c)), encoding)
                        total = total + values if is_average else max_lanes(total, values)
            scaled = to_lanes64(total) * multiplier
            if is_average:
                scaled = scaled // max(row_divisors[row] * col_divisors[col], 1)
            result = _apply_output_stage(round_shift(scaled, 31 - exponent), output)
            store_lanes(out, (batch, row, col, c), result, out.shape[3] - c)


@_compile_kernel("u1[:,:,:], u1[:,:,:], u1[:,:,:]", 2, 2, 3, 7)
def run_elementwise(
    left: Array,
    right: Array,
    out: Array,
    left_encoding: Pair,
    right_encoding: Pair,
    output: Shape,
    settings: Shape,
) -> None:
    function, a_multiplier, a_exponent, b_multiplier, b_exponent, multiplier, exponent = settings
    for i, j in np.ndindex(out.shape[:2]):
        for k in range(0, out.shape[2], WIDTH):
            a = load_lanes(left, (i, j, k)) if left.strides[2] else to_lanes32(left[i, j, 0] + 0)
            b = load_lanes(right, (i, j, k)) if right.strides[2] else to_lanes32(right[i, j, 0] + 0)
            x = to_lanes64(_subtract_zero_point(a, left_encoding))
            y = to_lanes64(_subtract_zero_point(b, right_encoding))
            positive_part = to_lanes64(0)
            if function == _MUL:
                value = x * y
            elif function == _PRELU:
                positive_part = rescale(max_lanes(x, 0), a_multiplier, a_exponent)
                value = min_lanes(x, 0) * y
            else:
                x = rescale(x << HEADROOM_BITS, a_multiplier, a_exponent)
                y = rescale(y << HEADROOM_BITS, b_multiplier, b_exponent)
                if function <= _SUB:
                    value = x + y if function == _ADD else x - y
                else:
                    value = max_lanes(x, y) if function == _MAX else min_lanes(x, y)
            result = _apply_output_stage(
                positive_part + rescale(value, multiplier, exponent), output
            )
            store_lanes(out, (i, j, k), result, out.shape[2] - k)


@_compile_kernel("u1[:,:], i4[:], u1[:,:]", 3, 4)
def run_softmax(rows: Array, table: Array, out: Array, output: Shape, settings: Shape) -> None:
    sign_flip, sum_shift, multiplier, exponent = settings
    for i in range(rows.shape[0]):
        maximum = total = 0
        for byte in rows[i]:
            maximum = max(maximum, byte ^ sign_flip)
        for byte in rows[i]:
            total += round_shift(table[maximum - (byte ^ sign_flip)], sum_shift)
        sum_exponent = 0
        while total >> (32 - sum_shift + sum_exponent) > 0:
            sum_exponent += 1
        fraction = ((total << sum_shift) >> sum_exponent) - (1 << 31)
        reciprocal = min(2 * compute_double_reciprocal(max(fraction, 0)), (1 << 31) - 1)
        for j in range(rows.shape[1]):
            probability = multiply_q31(reciprocal, table[maximum - (rows[i, j] ^ sign_flip)])
            value = round_shift(
                (probability * multiplier) >> 30, min(32 + sum_exponent - exponent, 62)
            )
            out[i, j] = min(max(value + output[0], output[1]), output[2])
