"""Multi-pass TopK: each pass splits the axis into chunks and keeps the top `k` of each."""

from __future__ import annotations

import numpy as np

from hal.codegen.addressing import compute_element_address, load_element
from hal.codegen.builder import Builder
from hal.codegen.expressions import INDEX, INT, Expression, Opcode, select
from hal.codegen.kernels.indexed import Indexed
from hal.codegen.ops.elementwise import cast_tensor
from hal.codegen.ops.indexing import create_axis_indices
from hal.codegen.ops.node import Node, register_lowering
from hal.codegen.statements import FunctionBuilder
from hal.codegen.symbolic import require_static
from hal.codegen.views import View

_MIN_CHUNK_SIZE = 64


@register_lowering("TopK")
def _lower_top_k(builder: Builder, node: Node) -> list[View]:
    values, index_dtype = node.x.move_axis(node.axis, -1), np.dtype(np.int64)
    if 0 in node.shape:
        return [View.from_scalar(0, t).expand(node.shape) for t in (node.dtype, index_dtype)]
    length, k = require_static((values.shape[-1], node.shape[node.axis]), "the axis of TopK")
    indices = create_axis_indices(builder, length, -1, values.rank).expand(values.shape)
    while True:
        chunk_size = min(max(4 * k, _MIN_CHUNK_SIZE), length)
        length = length // chunk_size * k + min(length % chunk_size, k)
        shape = (*values.shape[:-1], length)
        results = builder.allocate(values.dtype, shape), builder.allocate(INT, shape)
        _rank_chunks(builder, (values, indices), results, chunk_size, k, node.attrs["largest"])
        values, indices = results
        if length == k:
            indices = cast_tensor(builder, indices, index_dtype)
            return [view.move_axis(-1, node.axis) for view in (values, indices)]


def _rank_chunks(
    builder: Builder,
    sources: tuple[View, View],
    results: tuple[View, View],
    chunk_size: int,
    k: int,
    is_descending: bool,
) -> None:
    """Store the first `k` values of each chunk in stable order, and their indices."""
    values = sources[0]
    keys = builder.map(Opcode.SORT_KEY, values, dtype=INT) if values.dtype.kind == "f" else values

    def emit_element(code: FunctionBuilder, position: list[Expression]) -> None:
        *row, index = position
        key = code.bind("key", load_element(keys, position))
        start = code.bind("start", index // chunk_size * chunk_size)
        rank = code.declare("rank", 0)
        with code.loop("n", Opcode.MIN(start + chunk_size, values.shape[-1]), start) as n:
            other = code.bind("other", load_element(keys, [*row, n]))
            is_better = other > key if is_descending else other < key
            code.assign(
                rank, rank + select(Opcode.EQUAL(other, key), n < index, is_better).cast(INDEX)
            )
        with code.branch(rank < k):
            for source, result in zip(sources, results, strict=True):
                address = compute_element_address(result, [*row, index // chunk_size * k + rank])
                code.store(result.buffer, address, load_element(source, position))

    inputs, outputs = [keys, *sources], [result.buffer for result in results]
    builder.add_kernel(
        Indexed(
            "sort",
            INT,
            values.shape,
            emit_element,
            inputs,
            outputs=outputs,
            iteration_count=chunk_size,
        )
    )
