"""Binds each command to views of the machine's memories, and to the code that executes it."""

from collections.abc import Callable
from functools import partial, singledispatch
from itertools import chain
from typing import Any, get_args

import numpy as np
from numpy.lib.stride_tricks import as_strided

from hal.plugin import Array
from hal_npu_sim import commands as isa
from hal_npu_sim.commands import FRACTION_BITS, Command, Pair, Region
from hal_npu_sim.fixed_point import rescale, round_shift

Step = Callable[[], object]

_NO_PARTIAL = np.zeros((0, 0), np.int32)


def bind_command(command: Command, create_view: Callable[[Region], Array]) -> Step:
    """Return a callable that runs `command`. Raise `ValueError` if its regions are inconsistent."""
    regions = [*command.reads, command.write]
    regions += [command.partial.region] if command.partial else []
    if not isinstance(command.operation, isa.Dma):
        for region in regions:
            is_contiguous = region.shape[-1:] <= (1,) or region.strides[-1] == region.itemsize
            _check_regions(region.memory == "sram" and is_contiguous)
    return _bind_operation(command.operation, command, *map(create_view, regions))


def _check_regions(condition: bool) -> None:
    if not condition:
        raise ValueError("corrupt command stream: a command's regions do not match its operation")


def _import_kernels() -> Any:
    """Import the kernels lazily: numba is slow to import, and not every stream needs it."""
    from hal_npu_sim.machine import kernels

    return kernels


def _get_encoding(data: Array, zero_point: int) -> Pair:
    sign_flip = 128 * (data.dtype == np.int8)
    return sign_flip, zero_point + sign_flip


def _view_as_bytes(*arrays: Array) -> list[Array]:
    _check_regions(all(array.itemsize == 1 for array in arrays))
    return [array.view(np.uint8) for array in arrays]


def _flatten_window(window: isa.Window, command: Command) -> tuple[int, ...]:
    return (*chain(*window), *command.origin)


def _apply_output_stage(values: Array, output: isa.Output, out: Array) -> None:
    out[...] = np.minimum(np.maximum(values + output.zero, output.low), output.high)


@singledispatch
def _bind_operation(operation: isa.Operation, command: Command, /, *arrays: Any) -> Step:
    raise NotImplementedError(operation)


@_bind_operation.register
def _bind_dma(operation: isa.Dma, command: Command, source: Array, target: Array) -> Step:
    return partial(target.__setitem__, ..., source)


@_bind_operation.register(isa.Matrix)
@_bind_operation.register(isa.Depthwise)
def _bind_convolution(
    operation: isa.Matrix | isa.Depthwise,
    command: Command,
    image: Array,
    weights: Array,
    table: Array,
    out: Array,
    sums: Array = _NO_PARTIAL,
) -> Step:
    channel_count, is_matrix = out.shape[3], isinstance(operation, isa.Matrix)
    _check_regions(
        weights.shape == (*operation.window.size, image.shape[3], *[channel_count] * is_matrix)
    )
    _check_regions(
        table.shape == (3, weights.shape[-1]) == (3, channel_count) and len(image) == len(out)
    )
    encoding = (*_get_encoding(image, operation.zero), _get_encoding(weights, 0)[0])
    settings = _flatten_window(operation.window, command), encoding, tuple(operation.output)
    image, weights = _view_as_bytes(image, weights.reshape(-1, channel_count, copy=False))
    if isinstance(operation, isa.Depthwise):
        return partial(
            _import_kernels().run_depthwise, image, weights, table, *_view_as_bytes(out), *settings
        )
    is_first, is_last = command.partial[1:] if command.partial else (True, True)
    if command.partial:
        _check_regions(sums.shape == out.shape)
        sums = sums.reshape(-1, channel_count, copy=False)
    run_matrix = partial(_import_kernels().run_matrix, image, weights, table)
    if out.dtype != np.int32:
        flags = tuple(map(int, (is_first, is_last, operation.rounds_once)))
        return partial(run_matrix, *_view_as_bytes(out), sums, *settings, flags)

    def run_with_int32_output() -> None:
        totals = (
            sums
            if command.partial
            else np.empty((out.size // channel_count, channel_count), np.int32)
        )
        run_matrix(np.empty(out.shape, np.uint8), totals, *settings, (int(is_first), 0, 0))
        if is_last:
            out[...] = totals.reshape(out.shape)

    return run_with_int32_output


@_bind_operation.register
def _bind_pool(operation: isa.Pool, command: Command, *arrays: Array) -> Step:
    image, *divisors, out = arrays
    is_average = operation.function == "average"
    _check_regions(image.shape[::3] == out.shape[::3])
    _check_regions(not is_average or tuple(map(len, divisors)) == out.shape[1:3])
    encoding = _get_encoding(image, operation.zero)
    image, out = _view_as_bytes(image, out)
    return partial(
        _import_kernels().run_pool,
        image,
        *(divisors or [np.zeros(0, np.int32)] * 2),
        out,
        _flatten_window(operation.window, command),
        encoding,
        tuple(operation.output),
        (int(is_average), *operation.scale),
    )


@_bind_operation.register
def _bind_elementwise(
    operation: isa.Elementwise, command: Command, left: Array, right: Array, out: Array
) -> Step:
    encodings = map(_get_encoding, (left, right), operation.zeros)
    # Unlike broadcast_to's result, these are writable, so one kernel signature covers them.
    inputs = [
        as_strided(array, out.shape, np.broadcast_to(array, out.shape).strides)
        for array in (left, right)
    ]
    settings = (get_args(isa.Function).index(operation.function), *chain(*operation.scales))
    arrays = _view_as_bytes(*inputs, out)
    return partial(
        _import_kernels().run_elementwise, *arrays, *encodings, tuple(operation.output), settings
    )


@_bind_operation.register
def _bind_softmax(
    operation: isa.Softmax, command: Command, rows: Array, table: Array, out: Array
) -> Step:
    _check_regions(
        rows.shape == out.shape and table.shape == (256,) and 0 <= operation.sum_shift < 32
    )
    settings = (_get_encoding(rows, 0)[0], operation.sum_shift, *operation.scale)
    rows, out = _view_as_bytes(rows, out)
    return partial(
        _import_kernels().run_softmax, rows, table, out, tuple(operation.output), settings
    )


@_bind_operation.register
def _bind_lookup(
    operation: isa.Lookup, command: Command, data: Array, table: Array, out: Array
) -> Step:
    return partial(
        table.take, *_view_as_bytes(np.broadcast_to(data, out.shape)), out=out, mode="clip"
    )


@_bind_operation.register
def _bind_reduce(
    operation: isa.Reduce, command: Command, data: Array, out: Array, sums: Array = _NO_PARTIAL
) -> Step:
    combine = {"sum": np.add, "max": np.maximum, "min": np.minimum}[operation.function]
    axes = tuple(range(out.ndim, data.ndim))
    offset = operation.zero * (data.size // out.size if operation.function == "sum" else 1)
    is_first, is_last = command.partial[1:] if command.partial else (True, True)

    def run_step() -> None:
        total = combine.reduce(data, axes, np.int64) - offset
        total = total if is_first else combine(total, sums)
        if is_last:
            _apply_output_stage(rescale(total, *operation.scale), operation.output, out)
        else:
            sums[...] = total

    return run_step


@_bind_operation.register
def _bind_search(operation: isa.Search, command: Command, data: Array, out: Array) -> Step:
    find_index = getattr(data[..., ::-1] if operation.last else data, operation.function)

    def run_step() -> None:
        out[...] = data.shape[-1] - 1 - find_index(-1) if operation.last else find_index(-1)

    return run_step


@_bind_operation.register
def _bind_resize(
    operation: isa.Resize, command: Command, image: Array, rows: Array, cols: Array, out: Array
) -> Step:
    multiplier, exponent = operation.scale

    def run_step() -> None:
        values = image.astype(np.int64) - operation.zero
        for axis, taps, origin in zip((1, 2), (rows, cols), command.origin, strict=True):
            lower, upper = (values.take(index + origin, axis) for index in taps[:2])
            weight = taps[2].reshape(-1, *[1] * (3 - axis))
            values = (lower << FRACTION_BITS) + (upper - lower) * weight
        # The values have 38 bits, so the multiplier keeps 23 of its 31.
        bits = min(2 * FRACTION_BITS + 23 - exponent, 62)
        _apply_output_stage(round_shift(values * (multiplier >> 8), bits), operation.output, out)

    def run_step_in_float() -> None:
        """Interpolate in float32, rounding in the same order as LiteRT."""
        (top, left), total = command.origin, np.zeros(out.shape, np.float32)
        row_fractions = rows[2].view(np.float32)[:, None, None]
        col_fractions = cols[2].view(np.float32)[:, None]
        for col, col_weight in zip(cols, (1 - col_fractions, col_fractions), strict=False):
            for row, row_weight in zip(rows, (1 - row_fractions, row_fractions), strict=False):
                total += image.take(row + top, 1).take(col + left, 2) * row_weight * col_weight
        _apply_output_stage(np.trunc(total + np.float32(0.5)), operation.output, out)

    return run_step_in_float if operation.in_float else run_step


@_bind_operation.register
def _bind_convert(
    operation: isa.Convert,
    command: Command,
    data: Array,
    scales: Array,
    zero_points: Array,
    out: Array,
) -> Step:
    def dequantize() -> None:
        np.multiply(data - zero_points.astype(np.float32), scales, out=out)

    def quantize() -> None:
        with np.errstate(all="ignore"):
            scaled = data / scales
            if operation.ties == "away":
                scaled = np.trunc(scaled + np.copysign(0.5, scaled, dtype=np.float64))
            limits = np.iinfo(out.dtype)
            out[...] = np.fmin(np.fmax(np.rint(scaled) + zero_points, limits.min), limits.max)

    return dequantize if out.dtype == np.float32 else quantize
