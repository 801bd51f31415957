"""GroupQueryAttention.

Each row of the batch has `seqlens_k + 1` valid keys. The new keys are written after that row's
valid past keys, or at position 0 for a first prompt, which may be padded on the right. The present
cache has `max(total_sequence_length, past cache length)` positions, and the unwritten ones are 0.
"""

import operator
from typing import NamedTuple

import onnx_ir as ir

from hal.errors import DeclineError
from hal.graph.contrib.builder import ExpansionBuilder, Size
from hal.graph.contrib.definition import ContribOperator, InputTypes, OutputType, combine_sizes
from hal.graph.contrib.heads import (
    EXCLUDED_SCORE,
    compute_head_size,
    compute_scores,
    merge_heads,
    split_heads,
)
from hal.graph.contrib.rotary import create_rotation, read_position_ids
from hal.graph.value_info import get_constant, get_shape


class _Positions(NamedTuple):
    """Positions in the present cache. The tensors broadcast to [batch, head, query, key]."""

    capacity: Size
    is_first_prompt: ir.Value
    keys: ir.Value
    queries: ir.Value
    first_new_key: ir.Value
    last_valid_key: ir.Value


def _infer(types: InputTypes) -> list[OutputType]:
    head_count, kv_head_count = map(types.get_attribute, ("num_heads", "kv_num_heads"))
    batch_size, length, hidden_size = (types.get_size(0, axis) for axis in range(3))
    input_head_count = head_count + (0 if types.has_input(1) else 2 * kv_head_count)
    head_size = combine_sizes(operator.floordiv, hidden_size, input_head_count)
    output_shape = [batch_size, length, combine_sizes(operator.mul, head_size, head_count)]
    capacity = types.get_integer(6)
    cache_type, cache_shape = types.get_element_type(0), [batch_size, kv_head_count]
    if types.has_input(3):
        capacity = combine_sizes(max, capacity, types.get_size(3, 2))
        cache_type = types.get_element_type(3)
    if types.get_attribute("sliding_window_cache") or types.get_attribute("kv_cache_bit_width"):
        capacity = head_size = None
    cache = OutputType(cache_type, [*cache_shape, capacity, head_size])
    return [OutputType(types.get_element_type(0), output_shape), cache, cache]


def _expand(builder: ExpansionBuilder) -> list[ir.Value]:
    builder.require_defaults(
        k_quant_type="NONE", v_quant_type="NONE", qk_output=0, sliding_window_cache=0
    )
    builder.reject_inputs("k_scale", "v_scale", "q_norm_weight", "k_norm_weight", "query_seqlens")
    head_count, kv_head_count = map(builder.get_positive_attribute, ("num_heads", "kv_num_heads"))
    if head_count % kv_head_count:
        raise DeclineError("its attribute 'num_heads' is not a multiple of 'kv_num_heads'")
    (query, key, value), head_size = _read_heads(builder, head_count, kv_head_count)
    length = builder.get_size("query", 1)
    positions = _compute_positions(builder, length)
    if builder.attrs.get("do_rotary") == 1:
        rotation = create_rotation(
            builder,
            _get_rotary_positions(builder, positions, length),
            is_interleaved=builder.attrs.get("rotary_interleaved") == 1,
        )
        query, key = (rotation.apply(builder, x, head_size) for x in (query, key))
    cache_shape = [builder.get_size("query", 0), kv_head_count, positions.capacity, head_size]
    key, value = _update_caches(builder, [key, value], positions, cache_shape)

    # The query heads that share a key head become rows of one matrix, so no key is repeated.
    row_count = builder.compute_size("Mul", length, head_count // kv_head_count)
    grouped_shape, head_shape = [0, kv_head_count, row_count, 0], [0, head_count, length, 0]
    scores = compute_scores(builder, builder.reshape(query, grouped_shape), key, head_size)
    weights = _compute_weights(builder, builder.reshape(scores, head_shape), positions)
    context = builder.add("MatMul", builder.reshape(weights, grouped_shape), value)
    output = merge_heads(builder, builder.reshape(context, head_shape), head_count, head_size)
    return [output, key, value]


def _read_heads(
    builder: ExpansionBuilder, head_count: int, kv_head_count: int
) -> tuple[list[ir.Value], Size]:
    """Return the query, key and value as heads, and the head size."""
    query, hidden_size = builder.widen(builder.inputs["query"]), builder.get_size("query", 2)
    if "key" not in builder.inputs:
        key_end, value_end = head_count + kv_head_count, head_count + 2 * kv_head_count
        head_size = compute_head_size(builder, hidden_size, value_end)
        packed = split_heads(builder, query, value_end, head_size)
        bounds = ((0, head_count), (head_count, key_end), (key_end, value_end))
        return [builder.slice(packed, 1, start, end) for start, end in bounds], head_size
    lengths = [builder.get_size(name, 1) for name in ("query", "key")]
    if all(isinstance(length, int) for length in lengths) and lengths[0] != lengths[1]:
        raise DeclineError("its inputs 'key' and 'query' differ in sequence length")
    head_size = compute_head_size(builder, hidden_size, head_count)
    key, value = (
        split_heads(builder, builder.widen(x), kv_head_count, head_size)
        for x in builder.require_inputs("key", "value")
    )
    return [split_heads(builder, query, head_count, head_size), key, value], head_size


def _get_past_length(builder: ExpansionBuilder) -> Size:
    return builder.get_size("past_key", 2) if "past_key" in builder.inputs else 0


def _compute_positions(builder: ExpansionBuilder, length: Size) -> _Positions:
    total_length = builder.reshape(builder.inputs["total_sequence_length"], [])
    past_length = _get_past_length(builder)
    capacity = _compute_capacity(builder, total_length, length)
    keys = builder.create_range(capacity)
    # A lookup in a range returns its index, and fails if `seqlens_k` does not fit the caches.
    last_valid = builder.gather_rows(
        keys, builder.reshape(builder.inputs["seqlens_k"], [-1, 1, 1, 1])
    )
    is_first_prompt = builder.add("Equal", total_length, length)
    valid_past_length = builder.add("Sub", last_valid, builder.compute_size("Sub", length, 1))
    first_new = builder.gather_rows(
        builder.create_range(builder.compute_size("Add", past_length, 1)),
        builder.add("Where", is_first_prompt, 0, valid_past_length),
    )
    offsets = builder.add_with_axes("Unsqueeze", builder.create_range(length), [1])
    queries = builder.add("Add", first_new, offsets)
    return _Positions(capacity, is_first_prompt, keys, queries, first_new, last_valid)


def _compute_capacity(builder: ExpansionBuilder, total_length: ir.Value, length: Size) -> Size:
    """Return the length of the present cache, as a static size wherever that is possible."""
    past_length = _get_past_length(builder)
    if not (builder.has_output(1) or builder.has_output(2)):
        return builder.compute_size("Add", past_length, length)
    constant = get_constant(builder.inputs["total_sequence_length"])
    if constant is not None and constant.size == 1 and isinstance(past_length, int):
        return max(past_length, int(constant.item()))
    declared_shape = get_shape(builder.node.outputs[1]) or ()
    if len(declared_shape) == 4 and isinstance(declared_shape[2], int):
        return declared_shape[2]
    return builder.add_extremum("Max", total_length, past_length)


def _get_rotary_positions(
    builder: ExpansionBuilder, positions: _Positions, length: Size
) -> ir.Value:
    """Return [batch, 1, query]. A first prompt counts up from the first of any `position_ids`."""
    queries = builder.add("Gather", positions.queries, 0, axis=3)
    if "position_ids" not in builder.inputs:
        return queries
    position_ids = read_position_ids(builder)
    first_id = builder.add("Gather", builder.reshape(position_ids, [-1]), 0)
    own_ids = builder.add_with_axes("Unsqueeze", builder.slice(position_ids, 1, 0, length), [1])
    return builder.add(
        "Where", positions.is_first_prompt, builder.add("Add", queries, first_id), own_ids
    )


def _update_caches(
    builder: ExpansionBuilder, new_heads: list[ir.Value], positions: _Positions, shape: list[Size]
) -> list[ir.Value]:
    """Return the present key and value: rows that are gathered from the past and the new heads."""
    if "past_key" in builder.inputs or "past_value" in builder.inputs:
        pasts = builder.require_inputs("past_key", "past_value")
        new_heads = [
            builder.add("Concat", builder.widen(past), new, axis=2)
            for past, new in zip(pasts, new_heads, strict=True)
        ]
    rows = builder.add_with_axes("Unsqueeze", positions.keys, [1])
    offsets = builder.add("Sub", rows, positions.first_new_key)
    is_written = builder.add("Less", offsets, builder.get_size("query", 1))
    new_rows = builder.add("Add", offsets, _get_past_length(builder))
    sources = builder.add("Where", builder.add("Less", offsets, 0), rows, new_rows)
    indices = builder.add(
        "Expand", builder.add("Where", is_written, sources, 0), builder.create_shape(shape)
    )
    return [
        builder.add("Where", is_written, builder.add("GatherElements", x, indices, axis=2), 0.0)
        for x in new_heads
    ]


def _compute_weights(
    builder: ExpansionBuilder, scores: ir.Value, positions: _Positions
) -> ir.Value:
    """Apply the softcap, the bias, the masks and Softmax."""
    attrs, inputs = builder.attrs, builder.inputs
    if (softcap := float(attrs.get("softcap", 0))) > 0:
        scores = builder.add(
            "Mul", builder.add("Tanh", builder.add("Div", scores, softcap)), softcap
        )
    last_visible = positions.last_valid_key
    if "attention_bias" in inputs:  # It can be shorter than the cache.
        last_column = builder.compute_size("Sub", builder.get_size("attention_bias", 3), 1)
        columns = builder.add_extremum("Min", positions.keys, last_column)
        bias = builder.add("Gather", builder.widen(inputs["attention_bias"]), columns, axis=3)
        scores = builder.add("Add", scores, bias)
    if attrs.get("causal", 1):
        last_visible = builder.add_extremum("Min", positions.queries, last_visible)
    distances = builder.add("Sub", last_visible, positions.keys)
    is_excluded = builder.add("Less", distances, 0)
    if (window_size := attrs.get("local_window_size", -1)) >= 0:
        if not window_size or not attrs.get("causal", 1):
            raise DeclineError("its attribute 'local_window_size' must be positive, with causal=1")
        is_too_old = builder.add("Greater", distances, min(window_size, 2**31) - 1)
        is_excluded = builder.add("Or", is_excluded, is_too_old)
    scores = builder.add("Where", is_excluded, EXCLUDED_SCORE, scores)
    if "head_sink" not in inputs and attrs.get("smooth_softmax") != 1:
        return builder.add("Softmax", scores, axis=3)
    # The sink is one more score in each row, which has no value.
    sink: ir.Value | float = 0.0
    if "head_sink" in inputs:
        sink = builder.reshape(builder.widen(inputs["head_sink"]), [-1, 1, 1])
    batch_size, length = builder.get_size("query", 0), builder.get_size("query", 1)
    column_shape = builder.create_shape([batch_size, attrs["num_heads"], length, 1])
    scores = builder.add("Concat", builder.add("Expand", sink, column_shape), scores, axis=3)
    return builder.slice(builder.add("Softmax", scores, axis=3), 3, 1)


OPERATORS = (
    ContribOperator(
        "GroupQueryAttention",
        "query key? value? past_key? past_value? seqlens_k total_sequence_length cos_cache? "
        "sin_cache? position_ids? attention_bias? head_sink? k_scale? v_scale? q_norm_weight? "
        "k_norm_weight? query_seqlens?",
        "causal do_rotary k_quant_type kv_num_heads local_window_size num_heads qk_norm_epsilon "
        "qk_output rotary_interleaved scale sliding_window_cache smooth_softmax softcap "
        "v_quant_type",
        _infer,
        _expand,
        size_input="total_sequence_length",
    ),
)
