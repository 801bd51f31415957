"""Constant weights that stay in 2, 4 or 8 bits, and are dequantized inside the kernels."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from hal.codegen.addressing import load
from hal.codegen.expressions import (
    FLOAT,
    INT,
    UINT,
    VECTOR_WIDTH,
    DType,
    Expression,
    Value,
    create_vector,
    to_expression,
)
from hal.codegen.statements import FunctionBuilder
from hal.codegen.symbolic import require_static
from hal.codegen.views import Buffer, View
from hal.ops.sizes import ceil_divide
from hal.plugin import Array, get_integer_range

_WORD_BYTES = 4
_WORD_BITS = 32
_MIN_PACKED_ROW_BYTES = 16
"""A table with shorter rows would gain little from packing."""


@dataclass(eq=False, kw_only=True)
class DequantizedBuffer(Buffer):
    """The float32 result of DequantizeLinear on constants, which can also be read from those."""

    levels: View
    """The integers, as a whole row-major buffer."""
    scales: View
    zero_points: View
    block_shape: tuple[int, ...]
    """The elements of `levels` that share a scale and a zero point. Those have one per block."""
    bits: int
    """Each level, less the minimum of its type, fits in this many bits."""


class QuantizedMatrix:
    """A [depth, column] matrix whose columns have a scale and a zero point for each block.

    `words` is [panel, word, column in the panel]. A word has consecutive unsigned levels of one
    column, the first in its lowest bits, and lies within one block. `scales` and `zero_points` are
    [panel, block, column in the panel], the latter as four bytes to a word, or else as one scalar.
    The last word and the last panel are padded with zeros.
    """

    def __init__(
        self, view: View, source: DequantizedBuffer, block_size: int, panel_width: int
    ) -> None:
        self._view, self._source = view, source
        self._minimum = (get_integer_range(source.levels.dtype) or (0, 0))[0]
        self.depth, self.column_count = require_static(view.shape, "the shape of weights")
        self.bits, self.panel_width = source.bits, panel_width
        self.levels_per_word = _WORD_BITS // self.bits
        self.word_count = math.ceil(self.depth / self.levels_per_word)
        self.words_per_block = math.ceil(min(block_size, self.depth) / self.levels_per_word)
        self.block_count = math.ceil(self.word_count / self.words_per_block)
        self.words = self._create_panels(UINT, self.word_count, self._pack_levels)
        self.scales = self._create_panels(
            FLOAT, self.block_count, lambda: self._read_parameters(source.scales)
        )
        zero_points = (source.zero_points.to_array().astype(INT) - self._minimum).astype(np.uint8)
        self.zero_points = View.from_scalar(zero_points.flat[0])
        if (zero_points != zero_points.flat[0]).any():
            panels = self._create_panels(
                zero_points.dtype,
                self.block_count,
                lambda: self._read_parameters(View.from_array(zero_points)),
            )
            self.zero_points = View.from_function(
                UINT, [panels.count // _WORD_BYTES], lambda: panels.to_array().view("<u4")
            )
        self.views = [self.words, self.scales, self.zero_points]

    def get_split_alignment(self, part_depth: int) -> int:
        """Return what the depth of a part must be a multiple of, so that all parts stay packed."""
        block_size = self.words_per_block * self.levels_per_word
        return block_size if block_size <= part_depth else self.levels_per_word

    def load_words(self, column: Expression, word: Value) -> Expression:
        """Return the words of a vector of columns. `column` is a multiple of `VECTOR_WIDTH`."""
        return load(
            self.words, self._locate_vector(self.word_count, column, word), lanes=VECTOR_WIDTH
        )

    def load_scales(self, column: Expression, block: Value) -> Expression:
        """Return the scales of a vector of columns."""
        return load(
            self.scales, self._locate_vector(self.block_count, column, block), lanes=VECTOR_WIDTH
        )

    def load_zero_points(
        self, code: FunctionBuilder, column: Expression, block: Value
    ) -> Expression:
        """Return the zero points of a vector of columns as float32: a scalar if all match."""
        word = code.bind(
            "zero", load(self.zero_points, self._locate_vector(self.block_count, column, block))
        )
        if word.dtype == FLOAT:
            return word
        return _convert_levels(
            create_vector(_extract_bits(word, i, 8) for i in range(VECTOR_WIDTH))
        )

    def extract_levels(self, words: Expression, index: Value) -> Expression:
        """Return the level `index` of each of a vector of `words`, as float32."""
        levels = (_extract_bits(words.extract(i), index, self.bits) for i in range(VECTOR_WIDTH))
        return _convert_levels(create_vector(levels))

    def load_weight(self, depth: Expression, column: Expression) -> Expression:
        """Return one dequantized element."""
        word, lane = depth // self.levels_per_word, column % VECTOR_WIDTH
        levels = load(
            self.words, self._locate_vector(self.word_count, column, word) * VECTOR_WIDTH + lane
        )
        level = _extract_bits(levels, depth % self.levels_per_word, self.bits)
        address = self._locate_vector(self.block_count, column, word // self.words_per_block)
        zero_point = load(self.zero_points, address)
        if zero_point.dtype != FLOAT:
            zero_point = _convert_levels(_extract_bits(zero_point, lane, 8))
        scale = load(self.scales, address * VECTOR_WIDTH + lane)
        return (_convert_levels(level) - zero_point) * scale

    def _locate_vector(self, row_count: int, column: Expression, row: Value) -> Expression:
        """Return the index of the vector that contains `column`, in panels of `row_count` rows."""
        width = self.panel_width // VECTOR_WIDTH
        start = column // self.panel_width * (row_count * width)
        return start + column % self.panel_width // VECTOR_WIDTH + to_expression(row) * width

    def _create_panels(self, dtype: DType, row_count: int, compute: Callable[[], Array]) -> View:
        """`compute` returns [column, row]."""
        width = self.panel_width

        def compute_panels() -> Array:
            columns = np.pad(compute(), ((0, -self.column_count % width), (0, 0)))
            return np.ascontiguousarray(columns.reshape(-1, width, row_count).swapaxes(1, 2), dtype)

        shape = (math.ceil(self.column_count / width), row_count, width)
        return View.from_function(dtype, shape, compute_panels)

    def _pack_levels(self) -> Array:
        levels = np.zeros((self.column_count, self.word_count * self.levels_per_word), np.uint8)
        matrix = replace(self._view, buffer=self._source.levels.buffer).to_array()
        levels[:, : self.depth] = matrix.T.astype(np.int8 if self._minimum else np.uint8)
        levels[:, : self.depth] += np.uint8(-self._minimum)  # wraps around
        step = 8 // self.bits
        packed = levels[:, ::step].copy()
        for index in range(1, step):
            packed |= levels[:, index::step] << index * self.bits
        return packed.view("<u4")

    def _read_parameters(self, parameters: View) -> Array:
        """Return [column, block]: the parameter of the first element of each block."""
        view, source = self._view, self._source
        offset, depth_stride, column_stride = require_static(
            (view.offset, *view.strides), "weights"
        )
        depths = np.arange(self.block_count) * self.words_per_block * self.levels_per_word
        columns = np.arange(self.column_count)[:, None]
        indices = np.unravel_index(
            offset + columns * column_stride + depths * depth_stride,
            require_static(source.levels.shape, "weights"),
        )
        return parameters.to_array()[tuple(map(np.floor_divide, indices, source.block_shape))]


def _extract_bits(word: Expression, index: Value, bits: int) -> Expression:
    return (word >> to_expression(index) * bits) & (1 << bits) - 1


def _convert_levels(levels: Expression) -> Expression:
    return levels.cast(INT).cast(FLOAT)  # AVX2 has no conversion from unsigned integers


def create_dequantized_constant(
    floats: View,
    levels: View,
    scales: View,
    zero_points: View,
    block_shape: Sequence[int],
    bits: int | None = None,
) -> View:
    """Return the row-major constant `floats`, with the operands that it is computed from.

    `scales` and `zero_points` broadcast to the number of blocks on each axis. `bits` defaults to
    the width of the type of `levels`.
    """
    low, high = get_integer_range(levels.dtype) or (0, 2**_WORD_BITS)
    bits = bits or (high - low).bit_length()
    if bits > 8 or floats.dtype != FLOAT or not floats.count:
        return floats
    block_counts = list(map(ceil_divide, levels.shape, block_shape))
    buffer = DequantizedBuffer(
        FLOAT,
        floats.count,
        floats.to_array,
        levels=levels.compact(),
        scales=scales.expand(block_counts),
        zero_points=zero_points.expand(block_counts),
        block_shape=tuple(block_shape),
        bits=bits,
    )
    return View.from_buffer(buffer, floats.shape)


def find_packed_table(table: View, panel_width: int) -> QuantizedMatrix | None:
    """Return the transpose of a [row, element] table in packed form, if it is quantized or bytes.

    A matrix product with the same table, as in tied embeddings, has the same words.
    """
    if table.rank != 2 or not table.is_constant:
        return None
    shape = require_static(table.shape, "a table")
    if table.dtype in (np.int8, np.uint8) and shape[1] >= _MIN_PACKED_ROW_BYTES:
        levels, zero = table, View.from_scalar(0, table.dtype)
        floats = View.from_function(FLOAT, shape, lambda: levels.to_array().astype(FLOAT))
        table = create_dequantized_constant(floats, levels, View.from_scalar(1), zero, shape)
    return find_quantized_matrix(table.select_axes((1, 0)), panel_width)


def find_quantized_matrix(view: View, panel_width: int) -> QuantizedMatrix | None:
    """Return a [depth, column] `view` in packed form, if it has blocks of whole words."""
    source = view.buffer
    if not isinstance(source, DequantizedBuffer) or not view.is_constant or view.rank != 2:
        return None
    sizes = require_static((*view.shape, *view.strides, view.offset), "weights")
    depth, column_count, depth_stride, column_stride, offset = sizes
    layout = (source.levels.shape, source.levels.strides, source.block_shape)
    for size, stride, block_size in zip(
        *(require_static(x, "weights") for x in layout), strict=True
    ):
        if stride != depth_stride or size == 1 or not view.count:
            continue
        # The depth runs along this axis. After a Reshape, it may continue into the outer axes.
        starts = (offset + np.arange(column_count) * column_stride) // stride % size
        is_within_axis = starts.max() + depth <= size
        is_one_block = is_within_axis and (starts % block_size).max() + depth <= block_size
        is_aligned = not (starts % block_size).any() and (is_within_axis or not size % block_size)
        if is_one_block or (is_aligned and not block_size * source.bits % _WORD_BITS):
            return QuantizedMatrix(view, source, block_size, panel_width)
    return None
