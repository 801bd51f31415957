"""Attention with an online softmax: one pass over the keys, with a running maximum and sum.

A thread keeps one query and its weighted sums in registers. The threads of a layer take
different queries and read the same keys. Layers take turns at the keys, and are merged at the end.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import reduce
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from hal.codegen.addressing import compute_element_address, load
from hal.codegen.expressions import (
    FLOAT,
    VECTOR_WIDTH,
    Expression,
    Opcode,
    create_vector,
    select,
    to_expression,
)
from hal.codegen.kernels.attention import Attention
from hal.codegen.statements import GROUP_INDEX, THREAD_INDEX, FunctionBuilder, Grid
from hal.codegen.symbolic import estimate_size
from hal.codegen.views import View
from hal.plugin import Size, ceil_divide, min_size
from hal_gpu.target import Target

_LOWEST_FLOAT = float(np.finfo(np.float32).min)
"""The initial maximum. With -inf, a masked first key would yield exp(-inf + inf)."""


class AttentionTiling(NamedTuple):
    """The shape of a workgroup. A row is one query of one query head."""

    row_count: int
    layer_count: int


_SOFTWARE_TILING = AttentionTiling(8, 1)
"""Loads are fast only if all threads share their address, and barriers are slow."""
_HARDWARE_TILINGS = AttentionTiling(1, 64), AttentionTiling(32, 2)
"""For few rows and for many. Few rows fill a GPU only if many threads share their keys."""
_MIN_MANY_ROWS = 9


def choose_attention_tilings(body: Attention, adapter: Target) -> dict[AttentionTiling, Size]:
    """Return the tilings, each with a size that is 1 when it is to be used, and otherwise 0."""
    if adapter.software:
        return {_SOFTWARE_TILING: 1}
    for_few, for_many = _HARDWARE_TILINGS
    has_many_rows = min_size(body.query_count * body.group_size // _MIN_MANY_ROWS, 1)
    choices = {for_few: 1 - has_many_rows, for_many: has_many_rows}
    return {tiling: is_selected for tiling, is_selected in choices.items() if is_selected != 0}


def schedule_attention(body: Attention, tiling: AttentionTiling, code: FunctionBuilder) -> Grid:
    """Emit `body`, and return its grid."""
    return _AttentionSchedule(body, tiling, code).emit()


class _AttentionSchedule:
    def __init__(self, body: Attention, tiling: AttentionTiling, code: FunctionBuilder) -> None:
        self._body, self._tiling, self._code = body, tiling, code
        self._row_count = body.query_count * body.group_size
        block_count = ceil_divide(self._row_count, tiling.row_count)
        self._group_count = body.batch_size * body.key_head_count * block_count
        matrix = GROUP_INDEX // block_count
        self._batch = code.bind("batch", matrix // body.key_head_count)
        self._head = code.bind("head", matrix % body.key_head_count)
        self._block_row = code.bind("block_row", GROUP_INDEX % block_count * tiling.row_count)
        self._row = code.bind("row", self._block_row + THREAD_INDEX % tiling.row_count)
        # The threads past the last row repeat it, since they must reach the barriers.
        row = Opcode.MIN(self._row, self._row_count - 1)
        self._query = code.bind("query", row // body.group_size)
        self._member = code.bind("member", row % body.group_size)
        self._maximum = code.declare("maximum", to_expression(_LOWEST_FLOAT, FLOAT))
        self._total = code.declare("total", to_expression(0, FLOAT))
        zeros = to_expression(0, FLOAT, VECTOR_WIDTH)
        self._sums = [code.declare("sum", zeros) for _ in range(0, body.value_size, VECTOR_WIDTH)]

    def emit(self) -> Grid:
        body, code, (row_count, layer_count) = self._body, self._code, self._tiling
        query = list(self._load_vectors(body.query, self._query, self._member))
        key_end = to_expression(body.key_count)
        if body.causal_offset is not None:
            last_query = (self._block_row + (row_count - 1)) // body.group_size
            key_end = code.bind("end", Opcode.MIN(key_end, last_query + (body.causal_offset + 1)))
        layer = THREAD_INDEX // row_count if layer_count > 1 else 0
        with code.loop("key", key_end, layer, layer_count) as key:
            self._emit_step(query, key)
        if layer_count > 1:
            self._merge_layers()
        is_first_layer = row_count > THREAD_INDEX if layer_count > 1 else None
        with code.branch(self._row < self._row_count, is_first_layer):
            self._emit_results()
        return Grid(self._group_count, row_count * layer_count, self._group_count)

    def _emit_step(self, query: list[Expression], key: Expression) -> None:
        body, code = self._body, self._code
        products = to_expression(0, FLOAT, VECTOR_WIDTH)
        for left, right in zip(query, self._load_vectors(body.key, key), strict=True):
            products = code.bind("products", products + left * right)
        product = reduce(Opcode.ADD, map(products.extract, range(VECTOR_WIDTH)))
        indices = [self._batch, self._head, self._query, self._member, key]
        score = code.bind("score", body.compute_score(product, indices))
        with code.branch(score > self._maximum):
            correction = code.bind("correction", Opcode.EXP(self._maximum - score))
            code.assign(self._maximum, score)
            for total in (self._total, *self._sums):
                code.assign(total, total * correction)
        weight = code.bind("weight", Opcode.EXP(score - self._maximum))
        code.assign(self._total, self._total + weight)
        for total, value in zip(self._sums, self._load_vectors(body.value, key), strict=True):
            code.assign(total, total + value * weight)

    def _emit_results(self) -> None:
        """Loop over the channels, shifting the sums down, so that few epilogues are inlined."""
        code, size = self._code, self._body.value_size
        factor = code.bind("factor", select(Opcode.EQUAL(self._total, 0), 0, 1 / self._total))
        position = self._batch, self._query, self._head, self._member
        with code.loop("channel", size, step=VECTOR_WIDTH) as first_channel:
            for lane in range(min(size, VECTOR_WIDTH)):
                channel = first_channel + lane
                with code.branch(channel < size if 0 < size % VECTOR_WIDTH <= lane else None):
                    code.call_epilogue(self._sums[0].extract(lane) * factor, *position, channel)
            for destination, source in pairwise(self._sums):
                code.assign(destination, source)

    def _merge_layers(self) -> None:
        """Give each thread the total and the sums of its row over all layers."""
        code, (row_count, layer_count) = self._code, self._tiling
        partials = code.allocate_local_array(
            "partials", FLOAT, row_count * layer_count, VECTOR_WIDTH
        )

        def combine_layers(opcode: Opcode, vector: Expression) -> Expression:
            code.synchronize()
            code.store(partials, THREAD_INDEX, vector)
            code.synchronize()
            first = THREAD_INDEX % row_count
            result = code.declare("combined", partials.load(first))
            with code.loop("offset", partials.count, row_count, row_count) as offset:
                code.assign(result, opcode(result, partials.load(first + offset)))
            return result

        maximum = combine_layers(Opcode.MAX, create_vector([self._maximum] * VECTOR_WIDTH))
        correction = code.bind("correction", Opcode.EXP(self._maximum - maximum.extract(0)))
        totals = create_vector([self._total * correction] * VECTOR_WIDTH)
        code.assign(self._total, combine_layers(Opcode.ADD, totals).extract(0))
        for total in self._sums:
            code.assign(total, combine_layers(Opcode.ADD, total * correction))

    def _load_vectors(self, view: View, *inner_indices: Expression) -> Iterator[Expression]:
        """Load the last axis of a head as vectors, padded with zeros, each when it is requested."""
        code, size = self._code, estimate_size(view.shape[-1])
        indices = [self._batch, self._head, *inner_indices, to_expression(0)]
        start = code.bind("address", compute_element_address(view, indices))
        for channel in range(0, size, VECTOR_WIDTH):
            count = min(size - channel, VECTOR_WIDTH)
            if count == VECTOR_WIDTH and view.is_vectorizable and not view.is_scalar_constant:
                address = start // VECTOR_WIDTH + channel // VECTOR_WIDTH
                yield code.bind("vector", load(view, address, lanes=VECTOR_WIDTH))
            else:
                lanes = [load(view, start + (channel + i) * view.strides[-1]) for i in range(count)]
                yield code.bind("vector", create_vector([*lanes, *[0] * (VECTOR_WIDTH - count)]))
