"""Pools and depthwise convolutions: a window that slides over each channel independently."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import product

from hal.codegen.addressing import load_element, unravel_position
from hal.codegen.expressions import Expression, Value, join_conditions
from hal.codegen.kernels.kernel import KernelBody
from hal.codegen.kernels.reduction import Accumulator, ReductionKind, create_combiner
from hal.codegen.kernels.window import Window
from hal.codegen.statements import FunctionBuilder, Grid
from hal.codegen.symbolic import multiply_sizes
from hal.codegen.views import View
from hal.ops.sizes import Size, ceil_divide

_MAX_UNROLLED_TERMS = 512
_MAX_TILE_SIZE = 7
_DYNAMIC_TILE_SIZE = 4


class Stencil(KernelBody):
    """`source` and the result are [batch, *space, channel]. `weights` is [*kernel, channel].

    Each thread computes a tile of one channel, and loads each input of that tile once.
    """

    def __init__(
        self, reduction: ReductionKind, source: View, window: Window, weights: View | None = None
    ) -> None:
        self.kind, self.dtype = "depthwise" if weights else "pool", source.dtype
        self.source, self.window, self.weights = source, window, weights
        self.combiner = create_combiner(reduction, source.dtype)
        self.extents = (source.shape[0], *window.output_shape, source.shape[-1])
        self.inputs = [source, weights] if weights else [source]
        self.loads_per_result = tap_count = window.tap_count
        is_dense = set(window.input_dilations) == {1}
        self._is_unrolled = is_dense and tap_count <= _MAX_UNROLLED_TERMS // 4
        self.iteration_count = 0 if self._is_unrolled else tap_count
        self._tile = [1] * window.rank
        for axis in reversed(range(window.rank)) if self._is_unrolled else ():
            limit = min(_MAX_UNROLLED_TERMS // (tap_count * math.prod(self._tile)), _MAX_TILE_SIZE)
            if window.dilations[axis] == 1 and window.strides[axis] < window.kernel_shape[axis]:
                self._tile[axis] = _choose_tile_size(window.output_shape[axis], limit)

    def emit(self, code: FunctionBuilder) -> Grid:
        tile_counts = map(ceil_divide, self.window.output_shape, self._tile)
        shape = (self.extents[0], *tile_counts, self.extents[-1])
        with code.map_threads() as index:
            batch, *tiles, channel = unravel_position([(index, multiply_sizes(shape))], shape)
            origin = [code.bind("origin", i * n) for i, n in zip(tiles, self._tile, strict=True)]
            emit_tile = self._emit_unrolled if self._is_unrolled else self._emit_loop
            emit_tile(code, code.bind("batch", batch), origin, code.bind("channel", channel))
        return code.create_flat_grid(multiply_sizes(shape))

    def _emit_loop(
        self,
        code: FunctionBuilder,
        batch: Expression,
        output: list[Expression],
        channel: Expression,
    ) -> None:
        window = self.window
        accumulator = Accumulator(code, self.combiner, window.tap_count)
        with code.loop("tap", window.tap_count) as tap_index:
            tap = unravel_position([(tap_index, window.tap_count)], window.kernel_shape)
            term = self._load_input(code, [batch, *output, channel], tap)
            if self.weights:
                term *= load_element(self.weights, [*tap, channel])
            accumulator.add_term(term, tap_index)
        code.call_epilogue(accumulator.value, batch, *output, channel)

    def _emit_unrolled(
        self,
        code: FunctionBuilder,
        batch: Expression,
        origin: list[Expression],
        channel: Expression,
    ) -> None:
        window = self.window
        taps = list(product(*map(range, window.kernel_shape)))
        weights = {
            tap: code.bind("weight", load_element(self.weights, [*tap, channel]))
            for tap in taps
            if self.weights
        }
        inputs: dict[tuple[int, ...], Expression] = {}
        for steps in product(*map(range, self._tile)):
            output = [index + step for index, step in zip(origin, steps, strict=True)]
            position = [batch, *output, channel]
            # The first output that loads an input is in range if any that uses the input is.
            is_in_range = join_conditions(
                index < size
                for index, size, tile, step in zip(
                    output, window.output_shape, self._tile, steps, strict=True
                )
                if _can_overhang(size, tile, step)
            )
            result = None
            for tap in taps:
                axes = zip(steps, window.strides, tap, window.dilations, strict=True)
                key = tuple(step * stride + t * dilation for step, stride, t, dilation in axes)
                if key not in inputs:
                    inputs[key] = self._load_input(code, position, tap, is_in_range)
                term = inputs[key] * weights[tap] if weights else inputs[key]
                result = code.bind("sum", self.combiner.combine(result, term) if result else term)
            assert result is not None
            with code.branch(is_in_range):
                code.call_epilogue(result, *position)

    def _load_input(
        self,
        code: FunctionBuilder,
        position: Sequence[Expression],
        tap: Sequence[Value],
        is_in_range: Expression | None = None,
    ) -> Expression:
        indices, is_inside = self.window.locate_input(code, position[1:-1], tap)
        mask = join_conditions([is_inside, is_in_range])
        default = self.combiner.identity if is_inside else None
        value = load_element(self.source, [position[0], *indices, position[-1]], mask, default)
        return code.bind("x", value)


def _can_overhang(output_size: Size, tile_size: int, step: int) -> bool:
    """Return whether output `step` of the last tile can be past the end of the axis."""
    remainder = output_size % tile_size
    return bool(remainder) and step >= (remainder if isinstance(remainder, int) else 1)


def _choose_tile_size(output_size: Size, limit: int) -> int:
    """Return the cheapest size, where a tile costs its own length plus two overlapping inputs."""
    if not isinstance(output_size, int):
        return min(limit, _DYNAMIC_TILE_SIZE)
    return min(range(1, limit + 1), key=lambda size: math.ceil(output_size / size) * (size + 2))
