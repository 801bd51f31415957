"""Attention and RotaryEmbedding. The core expands the forms that are declined here."""

from __future__ import annotations

import numpy as np

from hal.codegen.builder import Builder
from hal.codegen.expressions import FLOAT, copy_value
from hal.codegen.kernels.attention import Attention
from hal.codegen.ops.elementwise import cast_tensor
from hal.codegen.ops.node import Node, register_lowering
from hal.codegen.symbolic import require_static
from hal.codegen.views import View
from hal.ops.sizes import Size
from hal.plugin import DeclineError

_MAX_HEAD_SIZE = 256
"""A thread keeps a query and its result in registers."""
_MAX_FAST_HEAD_SIZE = 64
"""Larger heads spill so many registers that two matrix products and a softmax are faster."""
_ONNX_FLOAT32 = 1


@register_lowering("Attention")
def _lower_attention(builder: Builder, node: Node) -> list[View]:
    attrs = node.attrs
    has_window = any(attrs.get(f"{side}_window_size", -1) != -1 for side in ("left", "right"))
    if has_window or node.get_input(6) or node.has_output(3):
        raise DeclineError("Attention has a window, nonpad_kv_seqlen or qk_matmul_output")
    dtypes = {view.dtype for view in node.inputs[:3]}
    if dtypes != {FLOAT} or attrs.get("softmax_precision", _ONNX_FLOAT32) != _ONNX_FLOAT32:
        raise DeclineError("Attention is not in float32")
    query, key, value = (
        _split_heads(builder, view, attrs.get(f"{name}_num_heads"))
        for view, name in zip(node.inputs, ("q", "kv", "kv"), strict=False)
    )
    past_length: Size = 0
    if (past_key := node.get_input(4)) and (past_value := node.get_input(5)):
        past_length = past_key.shape[2]
        key = _append_to_cache(builder, past_key, key)
        value = _append_to_cache(builder, past_value, value)
    sizes = (*query.shape[1::2], *value.shape[1::2])
    head_count, head_size, key_head_count, value_size = require_static(sizes, "the heads")
    if not head_size or not key_head_count or head_count % key_head_count:
        raise DeclineError(
            f"Attention cannot group {head_count} heads of size {head_size} "
            f"for {key_head_count} key heads"
        )
    batch_size, query_count, key_count = query.shape[0], query.shape[2], key.shape[2]
    score_bytes = batch_size * head_count * query_count * key_count * FLOAT.itemsize
    is_too_large = isinstance(score_bytes, int) and score_bytes > builder.target.max_buffer_bytes
    max_head_size = _MAX_HEAD_SIZE if is_too_large else _MAX_FAST_HEAD_SIZE
    if max(head_size, value_size) > max_head_size:
        raise DeclineError(f"Attention has a head size above {max_head_size}")
    for view, channel_count in ((key, head_size), (value, value_size)):
        expected_shape = (batch_size, key_head_count, key_count, channel_count)
        for size, expected in zip(view.shape, expected_shape, strict=True):
            builder.require_equal(size, expected)

    def group_heads(view: View) -> View:
        groups = (key_head_count, head_count // key_head_count)
        return builder.reshape(view, (batch_size, *groups, *view.shape[2:])).move_axis(2, 3)

    if mask := node.get_input(3):
        # A shorter last axis is padded, not broadcast.
        builder.require_equal(mask.shape[-1] if mask.rank else 1, key_count)
        mask = mask if mask.dtype.kind == "b" else cast_tensor(builder, mask, FLOAT)
        mask = group_heads(builder.broadcast(mask, (*query.shape[:3], key_count)))
    body = Attention(
        group_heads(query),
        key,
        value,
        mask,
        scale=attrs.get("scale", head_size**-0.5),
        softcap=attrs["softcap"],
        causal_offset=past_length if attrs["is_causal"] else None,
    )
    # In this layout, the Transpose and Reshape that merge the heads move no data.
    result = builder.compute(body, FLOAT, (batch_size, query_count, head_count, value_size))
    result = builder.reshape(result, node.shape) if node.x.rank == 3 else result.move_axis(2, 1)
    return [result, key, value]


def _split_heads(builder: Builder, view: View, head_count: int | None) -> View:
    """Return [batch, head, position, channel]."""
    if view.rank == 4:
        return view
    if view.rank != 3 or not head_count:
        raise DeclineError("an input of rank 3 requires its number of heads")
    shape = (*view.shape[:2], head_count, view.shape[2] // head_count)
    return builder.reshape(view, shape).move_axis(2, 1)


def _append_to_cache(builder: Builder, past: View, new: View) -> View:
    past_length, new_length = past.shape[2], new.shape[2]
    present = builder.allocate(new.dtype, (*new.shape[:2], past_length + new_length, new.shape[3]))
    builder.assign(present.slice(2, 0, past_length), copy_value, past)
    builder.assign(present.slice(2, past_length, new_length), copy_value, new)
    return present


@register_lowering("RotaryEmbedding")
def _lower_rotary_embedding(builder: Builder, node: Node) -> View:
    """One element-wise kernel, which reads each pair of channels in both orders."""
    x = _split_heads(builder, node.x, node.attrs.get("num_heads"))
    (head_size,) = require_static(x.shape[3:], "the size of a head")
    if node.get_input(3) or node.attrs["rotary_embedding_dim"] not in (0, head_size):
        raise DeclineError("RotaryEmbedding has position_ids, or rotates part of a head")
    if x.dtype != FLOAT:
        raise DeclineError("RotaryEmbedding is not in float32")
    pair_axis, pair_shape = (4, (head_size // 2, 2))
    if not node.attrs["interleaved"]:
        pair_axis, pair_shape = 3, pair_shape[::-1]
    pairs = builder.reshape(x, (*x.shape[:3], *pair_shape))
    signs = View.from_array(np.array([-1, 1], FLOAT))
    rotated = builder.map(
        lambda own, partner, cosine, sine, sign: own * cosine + partner * sign * sine,
        pairs,
        pairs.slice(pair_axis, 1, 2, -1),
        *(cache.insert_axis(1).insert_axis(pair_axis) for cache in node.inputs[1:]),
        signs if pair_axis == 4 else signs.insert_axis(1),
    )
    result = builder.reshape(rotated, x.shape)
    return result if node.x.rank == 4 else builder.reshape(result.move_axis(1, 2), node.shape)
