"""MultiHeadAttention, and Attention, which also has the input projection."""

import operator
from itertools import accumulate, pairwise
from typing import NamedTuple

import onnx_ir as ir

from hal.descriptors import Dim
from hal.errors import DeclineError
from hal.graph.contrib.builder import MAX_INDEX, ExpansionBuilder, Size
from hal.graph.contrib.definition import ContribOperator, InputTypes, OutputType, combine_sizes
from hal.graph.contrib.heads import (
    EXCLUDED_SCORE,
    compute_head_size,
    compute_scores,
    merge_heads,
    split_heads,
)


class _Sizes(NamedTuple):
    batch: Size
    query_length: Size
    past_length: Size
    new_key_length: Size
    head_size: Size
    value_head_size: Size


def _attend(
    builder: ExpansionBuilder, heads: list[ir.Value], sizes: _Sizes, mask_name: str
) -> ir.Value:
    """Return the output for the query, key and value `heads`, which include the past."""
    query, key, value = heads
    scores = builder.add_bias(
        compute_scores(builder, query, key, sizes.head_size), "attention_bias"
    )
    key_length = builder.compute_size("Add", sizes.past_length, sizes.new_key_length)
    key_positions = builder.create_range(key_length)
    if mask_name in builder.inputs:
        is_visible = _read_padding_mask(builder, mask_name, sizes.batch, key_positions)
        penalty = float(builder.attrs.get("mask_filter_value", -10000))
        scores = builder.add("Add", scores, builder.add("Where", is_visible, 0.0, penalty))
    # ONNX Runtime applies no causal mask to a single query, whatever the number of new keys.
    if builder.attrs.get("unidirectional") == 1 and sizes.query_length != 1:
        positions = builder.add("Add", builder.create_range(sizes.query_length), sizes.past_length)
        is_single = builder.add("Equal", sizes.query_length, 1)
        last_visible = builder.reshape(
            builder.add("Where", is_single, MAX_INDEX, positions), [-1, 1]
        )
        is_future = builder.add("Greater", key_positions, last_visible)
        scores = builder.add("Where", is_future, EXCLUDED_SCORE, scores)
    context = builder.add("MatMul", builder.add("Softmax", scores, axis=3), value)
    return merge_heads(builder, context, builder.attrs["num_heads"], sizes.value_head_size)


def _read_padding_mask(
    builder: ExpansionBuilder, name: str, batch_size: Size, key_positions: ir.Value
) -> ir.Value:
    """Return whether each key is visible, in a shape that broadcasts to the scores."""
    mask, rank = builder.inputs[name], builder.get_rank(name, 1, 2, 3)
    if rank > 1:
        axes = [1, 2] if rank == 2 else [1]
        return builder.add("Greater", builder.add_with_axes("Unsqueeze", mask, axes), 0)
    # A vector has the end of each row. If it has two entries for each row, the starts follow.
    rows = builder.add_with_axes("Unsqueeze", builder.create_range(batch_size), [1, 2, 3])
    has_starts = builder.add(
        "Equal", builder.get_size(name, 0), builder.compute_size("Mul", batch_size, 2)
    )
    start_indices = builder.add("Add", rows, builder.add("Where", has_starts, batch_size, 0))
    starts = builder.add("Where", has_starts, builder.add("Gather", mask, start_indices), 0)
    return builder.add(
        "And",
        builder.add("Not", builder.add("Less", key_positions, starts)),
        builder.add("Less", key_positions, builder.add("Gather", mask, rows)),
    )


def _infer_multi_head_attention(types: InputTypes) -> list[OutputType]:
    element_type, head_count = types.get_element_type(0), types.get_attribute("num_heads")
    key_index = 1 if types.has_input(1) else 0
    value_index = 2 if types.has_input(2) else key_index

    def get_head_size(index: int) -> Dim:
        shape = types.get_shape(index) or [None]
        is_merged = len(shape) == 3
        return combine_sizes(operator.floordiv, shape[2], head_count) if is_merged else shape[-1]

    key_length = types.get_size(key_index, 2 if len(types.get_shape(key_index) or ()) == 4 else 1)
    if types.has_input(6):
        key_length = combine_sizes(operator.add, key_length, types.get_size(6, 2))
    if types.has_input(8):  # The past and the present share one buffer.
        key_length = types.get_size(6, 2)
    batch_size, query_length = types.get_size(0, 0), types.get_size(0, 1)
    hidden_size = combine_sizes(operator.mul, get_head_size(value_index), head_count)
    shapes = (
        [batch_size, query_length, hidden_size],
        [batch_size, head_count, key_length, get_head_size(key_index)],
        [batch_size, head_count, key_length, get_head_size(value_index)],
    )
    return [OutputType(element_type, shape) for shape in shapes]


def _expand_multi_head_attention(builder: ExpansionBuilder) -> list[ir.Value]:
    builder.reject_inputs("past_sequence_length", "cache_indirection")
    if builder.has_output(3):
        raise DeclineError("its output 'qk' is not supported")
    head_count = builder.get_positive_attribute("num_heads")
    # For the query, key and value: the input that holds it, and its index if that input is packed.
    sources = [("query", 0), ("key", 0), ("value", 0)]
    if "key" not in builder.inputs:
        builder.get_rank("query", 5)
        sources = [("query", index) for index in range(3)]
    elif "value" not in builder.inputs:
        builder.get_rank("key", 5)
        sources[2] = ("key", 1)
    heads, head_sizes = [], []
    bias_start: Size = 0
    for name, index in sources:
        x, rank = builder.widen(builder.inputs[name]), builder.get_rank(name, 3, 4, 5)
        head_size = builder.get_size(name, -1)
        if rank == 3:
            head_size = compute_head_size(builder, head_size, head_count)
            x = split_heads(builder, x, head_count, head_size)
        elif rank == 5:
            x = builder.add("Transpose", builder.add("Gather", x, index, axis=3), perm=[0, 2, 1, 3])
        hidden_size = builder.compute_size("Mul", head_size, head_count)
        bias_end = builder.compute_size("Add", bias_start, hidden_size)
        if "bias" in builder.inputs and rank != 4:  # Rank 4 is a cache, which includes its bias.
            bias = builder.slice(builder.widen(builder.inputs["bias"]), 0, bias_start, bias_end)
            x = builder.add("Add", x, builder.reshape(bias, [head_count, 1, head_size]))
        bias_start = bias_end
        heads.append(x)
        head_sizes.append(head_size)

    past_length: Size = 0
    if "past_key" in builder.inputs or "past_value" in builder.inputs:
        for index, past in enumerate(builder.require_inputs("past_key", "past_value"), 1):
            heads[index] = builder.add("Concat", builder.widen(past), heads[index], axis=2)
        past_length = builder.get_size("past_key", 2)
    key_name = sources[1][0]
    sizes = _Sizes(
        builder.get_size("query", 0),
        builder.get_size("query", 1),
        past_length,
        builder.get_size(key_name, 2 if builder.get_rank(key_name) == 4 else 1),
        head_sizes[0],
        head_sizes[2],
    )
    return [_attend(builder, heads, sizes, "key_padding_mask"), *heads[1:]]


def _infer_attention(types: InputTypes) -> list[OutputType]:
    element_type, head_count = types.get_element_type(0), types.get_attribute("num_heads")
    hidden_sizes = types.get_attribute("qkv_hidden_sizes")
    hidden_size = (
        hidden_sizes[2]
        if hidden_sizes
        else combine_sizes(operator.floordiv, types.get_size(1, 1), 3)
    )
    batch_size, length = types.get_size(0, 0), types.get_size(0, 1)
    key_length = length
    if types.get_attribute("past_present_share_buffer"):
        key_length = types.get_size(4, 3)
    elif types.has_input(4):
        key_length = combine_sizes(operator.add, length, types.get_size(4, 3))
    head_size = combine_sizes(operator.floordiv, hidden_size, head_count)
    return [
        OutputType(element_type, [batch_size, length, hidden_size]),
        OutputType(element_type, [2, batch_size, head_count, key_length, head_size]),
    ]


def _expand_attention(builder: ExpansionBuilder) -> list[ir.Value]:
    builder.require_defaults(do_rotary=0, past_present_share_buffer=0)
    inputs, head_count = builder.inputs, builder.get_positive_attribute("num_heads")
    hidden_sizes = builder.attrs.get("qkv_hidden_sizes")
    hidden_sizes = (
        hidden_sizes or [builder.compute_size("Div", builder.get_size("weights", 1), 3)] * 3
    )
    if len(hidden_sizes) != 3:
        raise DeclineError("its attribute 'qkv_hidden_sizes' must have three elements")
    # The product stays in the inputs' type, so that float16 weights are not stored as float32.
    projection = builder.add("MatMul", inputs["input"], inputs["weights"])
    projection.type = inputs["input"].type
    projection = builder.add_bias(builder.widen(projection))
    bounds = accumulate([0, *hidden_sizes], lambda a, b: builder.compute_size("Add", a, b))
    head_sizes = [compute_head_size(builder, size, head_count) for size in hidden_sizes]
    heads = [
        split_heads(builder, builder.slice(projection, 2, start, end), head_count, head_size)
        for (start, end), head_size in zip(pairwise(bounds), head_sizes, strict=True)
    ]
    past_length: Size = 0
    if "past" in inputs:
        past, past_length = builder.widen(inputs["past"]), builder.get_size("past", 3)
        for index in (1, 2):
            cache = builder.add("Gather", past, index - 1)
            heads[index] = builder.add("Concat", cache, heads[index], axis=2)
    batch_size, length = builder.get_size("input", 0), builder.get_size("input", 1)
    sizes = _Sizes(batch_size, length, past_length, length, head_sizes[0], head_sizes[2])
    caches = [builder.add_with_axes("Unsqueeze", x, [0]) for x in heads[1:]]
    return [_attend(builder, heads, sizes, "mask_index"), builder.add("Concat", *caches, axis=0)]


OPERATORS = (
    ContribOperator(
        "MultiHeadAttention",
        "query key? value? bias? key_padding_mask? attention_bias? past_key? past_value? "
        "past_sequence_length? cache_indirection?",
        "mask_filter_value num_heads scale unidirectional",
        _infer_multi_head_attention,
        _expand_multi_head_attention,
    ),
    ContribOperator(
        "Attention",
        "input weights bias? mask_index? past? attention_bias? past_sequence_length?",
        "do_rotary mask_filter_value num_heads past_present_share_buffer qkv_hidden_sizes "
        "rotary_embedding_dim scale unidirectional",
        _infer_attention,
        _expand_attention,
    ),
)
