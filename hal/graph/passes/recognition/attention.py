"""Attention, written as `softmax(mask(scale * query @ key^T)) @ value`."""

from collections.abc import Iterator
from dataclasses import dataclass

import onnx_ir as ir

from hal.graph.passes.recognition.attention_masks import Mask, iter_masks
from hal.graph.passes.recognition.matching import (
    Match,
    ReplacementBuilder,
    Sizes,
    find_consumer,
    find_operands,
    find_producer,
    get_inputs,
    iter_operand_orders,
    pad_sizes,
    read_scalar,
    read_sizes,
    skip_identities,
)

_SCALE_RANGE = (2.0**-20, 2.0**20)
"""Moving a factor outside this range across the product could cause an overflow or underflow."""


@dataclass(frozen=True)
class _Attention:
    """Operands of rank 4, or of rank 3 for one head. The key is [..., head size, length]."""

    query: ir.Value
    transposed_key: ir.Value
    value: ir.Value
    mask: Mask | None
    scale: float
    has_nan_guard: bool
    """Whether the model replaces the NaN weights of a fully masked row by zeros."""

    def build(self, builder: ReplacementBuilder) -> ir.Value:
        query, scale = _remove_scale(self.query, self.scale)
        transposed_key, scale = _remove_scale(self.transposed_key, scale)
        operands = [query, _build_key(builder, transposed_key), self.value]
        key, value = map(_find_repeated_heads, operands[1:])
        if key and value and read_sizes(key)[1] == read_sizes(value)[1]:
            operands[1:] = key, value
        query, key, value = (
            builder.convert_shape("Reshape", x, _add_head_axis(read_sizes(x))) for x in operands
        )
        output_sizes = (*read_sizes(self.query)[:-1], read_sizes(value)[3])
        score_sizes = (*output_sizes[:-1], read_sizes(key)[2])
        is_causal = self.mask is not None and self.mask.is_causal(score_sizes)
        mask, bias = None if is_causal else self.mask, None
        if mask is not None:
            bias = mask.build_bias(builder)
            bias_sizes = _add_head_axis(pad_sizes(bias, len(score_sizes)))
            bias = builder.convert_shape("Reshape", bias, bias_sizes)
            # Attention would pad a last axis of 1, and not broadcast it.
            bias = builder.convert_shape("Expand", bias, bias_sizes[:2] + score_sizes[-2:])
        sizes, attrs = _add_head_axis(output_sizes), {"scale": scale, "is_causal": int(is_causal)}
        output = builder.add_typed("Attention", sizes, query, key, value, bias, **attrs)
        output = builder.convert_shape("Reshape", output, output_sizes)
        if mask is None or self.has_nan_guard:
            return output
        return mask.restore_nan_rows(builder, output)


def match_attention(softmax: ir.Node, opset: int) -> Iterator[Match]:
    """Yield the matches around the node `softmax`."""
    weights = softmax.outputs[0]
    sizes = read_sizes(weights)
    axis = softmax.attributes.get_int("axis", -1 if opset >= 13 else 1)
    if len(sizes) not in (3, 4) or axis not in (-1, len(sizes) - 1) or 0 in sizes:
        return
    guarded_weights = _find_nan_guard(weights)
    weights = guarded_weights or weights
    # The query heads that share a key head may be the rows of one matrix in both products.
    grouping = find_consumer(weights, "Reshape")
    weights = grouping.outputs[0] if grouping else weights
    context = find_consumer(weights, "MatMul")
    if context is None or skip_identities(get_inputs(context)[0]) is not weights:
        return
    output, value = context.outputs[0], get_inputs(context)[1]
    product_sizes = read_sizes(weights)
    if grouping:
        ungrouping = find_consumer(output, "Reshape")
        if ungrouping is None or not _is_grouped(product_sizes, sizes):
            return
        output = ungrouping.outputs[0]
    if read_sizes(value)[:-1] != (*product_sizes[:-2], sizes[-1]):
        return
    if read_sizes(output) != (*sizes[:-1], read_sizes(value)[-1]):
        return
    for scores, mask in iter_masks(get_inputs(softmax)[0]):
        if grouping and (operands := find_operands(scores, "Reshape")):
            scores = operands[0]
        scores, scale = _remove_scale(scores, 1.0)
        if not (operands := find_operands(scores, "MatMul")):
            continue
        query, key = operands
        head_size = read_sizes(query)[-1:]
        if read_sizes(key) != (*product_sizes[:-2], *head_size, sizes[-1]):
            continue
        if read_sizes(query)[:-1] != product_sizes[:-1]:
            continue
        if grouping:
            query = next(iter(find_operands(query, "Reshape")), query)
        if read_sizes(query) == (*sizes[:-1], *head_size):
            attention = _Attention(query, key, value, mask, scale, guarded_weights is not None)
            inputs = [query, key, value, *([mask.operand] if mask else [])]
            yield Match(inputs, output, attention.build)


def _add_head_axis(sizes: Sizes) -> Sizes:
    return sizes if len(sizes) == 4 else (sizes[0], 1, *sizes[1:])


def _is_grouped(grouped: Sizes, sizes: Sizes) -> bool:
    """Return whether `grouped` is `sizes` with groups of heads merged into the query axis."""
    if len(grouped) != 4 or len(sizes) != 4 or grouped[::3] != sizes[::3]:
        return False
    return isinstance(sizes[1], int) and isinstance(grouped[1], int) and not sizes[1] % grouped[1]


def _find_nan_guard(weights: ir.Value) -> ir.Value | None:
    """Return `Where(IsNaN(weights), 0, weights)`, if the graph has it."""
    if (node := find_consumer(weights, "Where")) is None:
        return None
    condition, zero, other = map(skip_identities, get_inputs(node))
    is_guard = find_operands(condition, "IsNaN") == [weights] and read_scalar(zero) == 0
    output = node.outputs[0]
    is_same_shape = read_sizes(output) == read_sizes(weights)
    return output if is_guard and other is weights and is_same_shape else None


def _remove_scale(value: ir.Value, scale: float) -> tuple[ir.Value, float]:
    """Return `value` without a positive constant factor, and `scale` times that factor."""
    factors = [(x, read_scalar(factor)) for x, factor in iter_operand_orders(value, "Mul")]
    if (operands := find_operands(value, "Div")) and (divisor := read_scalar(operands[1])):
        factors.append((operands[0], 1 / divisor))
    for x, factor in factors:
        is_in_range = factor is not None and _SCALE_RANGE[0] <= factor <= _SCALE_RANGE[1]
        if factor and is_in_range and read_sizes(x) == read_sizes(value):
            return x, scale * factor
    return value, scale


def _build_key(builder: ReplacementBuilder, transposed_key: ir.Value) -> ir.Value:
    """Return `transposed_key` with its last two axes swapped."""
    *batch_sizes, head_size, length = read_sizes(transposed_key)
    sizes = (*batch_sizes, length, head_size)
    # torch.export merges the batch axes for its Transpose, which keeps the order of the matrices.
    merged = next(iter(find_operands(transposed_key, "Reshape")), transposed_key)
    node = find_producer(merged, "Transpose")
    if node is not None and tuple(node.attributes.get_ints("perm", ())) == _swap_last_axes(merged):
        source = get_inputs(node)[0]
        for key in (*find_operands(source, "Reshape")[:1], source):
            if read_sizes(key) == sizes and read_sizes(source)[-2:] == sizes[-2:]:
                return key
    return builder.add_typed(
        "Transpose", sizes, transposed_key, perm=_swap_last_axes(transposed_key)
    )


def _swap_last_axes(value: ir.Value) -> tuple[int, ...]:
    rank = len(read_sizes(value))
    return (*range(rank - 2), rank - 1, rank - 2)


def _find_repeated_heads(value: ir.Value) -> ir.Value | None:
    """Return x if `value` repeats each head of x consecutively: Unsqueeze, Expand and Reshape."""
    sizes, values = read_sizes(value), [value]
    for op_types in (["Reshape"], ["Expand"], ["Unsqueeze", "Reshape"]):
        if (node := find_producer(values[-1], *op_types)) is None:
            return None
        values.append(get_inputs(node)[0])
    expanded, unsqueezed, source = map(read_sizes, values[1:])
    if (
        len(sizes) != 4
        or len(expanded) != 5
        or expanded[:1] + expanded[3:] != sizes[:1] + sizes[2:]
    ):
        return None
    is_repeat = source == expanded[:2] + expanded[3:] and unsqueezed == (
        *source[:2],
        1,
        *source[2:],
    )
    return values[-1] if is_repeat else None
