"""RotaryEmbedding, written as `x * cos + concat(-second_half, first_half) * sin`."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import onnx_ir as ir

from hal.graph.passes.recognition.matching import (
    Match,
    ReplacementBuilder,
    find_operands,
    find_producer,
    get_inputs,
    is_broadcastable,
    iter_operand_orders,
    pad_sizes,
    read_integers,
    read_scalar,
    read_sizes,
    skip_identities,
)
from hal.graph.value_info import get_constant


def match_rotary_embedding(node: ir.Node) -> Iterator[Match]:
    """Yield the matches in which `node` adds the two products."""
    output = node.outputs[0]
    sizes = read_sizes(output)
    if len(sizes) != 4 or not isinstance(sizes[3], int) or sizes[3] % 2:
        return
    table_sizes, half = (sizes[0], 1, *sizes[2:]), sizes[3] // 2
    for direct, crossed in iter_operand_orders(output, "Add"):
        for x, cosines in iter_operand_orders(direct, "Mul"):
            for rotated, sines in iter_operand_orders(crossed, "Mul"):
                tables = [cosines, sines]
                if (
                    read_sizes(x) == sizes
                    and _is_rotation(rotated, x, half)
                    and all(is_broadcastable(table, table_sizes) for table in tables)
                    and all(_has_equal_halves(table, half) for table in tables)
                ):
                    yield Match([x, *tables], output, partial(_build_rotation, x, tables, half))


def _is_last_axis_concat(value: ir.Value) -> bool:
    node = find_producer(value, "Concat")
    return node is not None and node.attributes.get_int("axis") in (-1, len(read_sizes(value)) - 1)


def _is_rotation(value: ir.Value, x: ir.Value, half: int) -> bool:
    parts = find_operands(value, "Concat")
    if len(parts) != 2 or not _is_last_axis_concat(value):
        return False
    negated = find_operands(parts[0], "Neg")
    return bool(negated) and _is_half(negated[0], x, half, 1) and _is_half(parts[1], x, half, 0)


def _is_half(value: ir.Value, x: ir.Value, half: int, index: int) -> bool:
    """Return whether `value` is the half `index` (0 or 1) of the last axis of `x`."""
    node = find_producer(value, "Slice", "Split")
    if node is None or skip_identities(get_inputs(node)[0]) is not x:
        return False
    if read_sizes(value) != (*read_sizes(x)[:3], half):
        return False
    if node.op_type == "Split":
        return len(node.outputs) == 2 and value.index() == index
    return (
        read_integers(node, "starts", 1) in ([index * half], [(index - 2) * half])
        and read_integers(node, "axes", 3) in ([3], [-1])
        and read_integers(node, "steps", 4) in ([], [1])
    )


def _has_equal_halves(value: ir.Value, half: int) -> bool:
    """Return whether the last axis provably repeats itself: the operator has one angle a pair."""
    while read_sizes(value)[-1:] == (2 * half,):
        value = skip_identities(value)
        if (array := get_constant(value)) is not None:
            return np.array_equal(array[..., :half], array[..., half:])
        if _is_last_axis_concat(value):
            parts = find_operands(value, "Concat")
            return len(parts) == 2 and parts[0] is parts[1]
        if (source := _find_row_source(value)) is None:
            break
        value = source
    return False


def _find_row_source(value: ir.Value) -> ir.Value | None:
    """Return the operand if each row of `value` is an element-wise function of one of its rows.

    The caller checks that both have rows of one length.
    """
    for source, factor in iter_operand_orders(value, "Mul"):
        if read_scalar(factor) is not None:
            return source
    node = find_producer(
        value, "Cos", "Sin", "Cast", "Reshape", "Squeeze", "Unsqueeze", "Expand", "Gather", "Slice"
    )
    if node is None:
        return None
    source = get_inputs(node)[0]
    last_axis = {-1, len(read_sizes(source)) - 1}
    if node.op_type == "Gather" and node.attributes.get_int("axis", 0) in last_axis:
        return None
    if node.op_type == "Slice" and last_axis & set(read_integers(node, "axes", 3) or last_axis):
        return None
    return source


def _build_rotation(
    x: ir.Value, tables: list[ir.Value], half: int, builder: ReplacementBuilder
) -> ir.Value:
    sizes = read_sizes(x)
    caches = []
    for table in tables:
        batch_size, _, length, _ = pad_sizes(table, 4)
        sliced_sizes = (*read_sizes(table)[:-1], half)
        cache = builder.add_typed("Slice", sliced_sizes, table, [0], [half], [-1])
        cache = builder.convert_shape("Reshape", cache, (batch_size, length, half))
        caches.append(builder.convert_shape("Expand", cache, (sizes[0], sizes[2], half)))
    return builder.add_typed("RotaryEmbedding", sizes, x, *caches)
