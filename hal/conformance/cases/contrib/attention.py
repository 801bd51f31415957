"""MultiHeadAttention and Attention."""

from typing import Any

import numpy as np

from hal.conformance.cases.contrib.registry import NodeData, Run, register_variants, to_float64
from hal.descriptors import Array

_HEAD_COUNT, _HEAD_SIZE = 4, 8
_HIDDEN_SIZE = _HEAD_COUNT * _HEAD_SIZE


def split_heads(x: Array, head_count: int) -> Array:
    """Convert [batch, sequence, hidden] to [batch, head, sequence, channel]."""
    return x.reshape(*x.shape[:2], head_count, -1).swapaxes(1, 2)


def _create_mask(run: Run, kind: str, key_length: int) -> tuple[Array | None, Array]:
    """Return the input, and whether each key is visible as [batch, query, key]."""
    shape, rng = (run.batch_size, run.length, key_length), run.input_rng
    ends = rng.integers(2, key_length + 1, run.batch_size)
    starts = rng.integers(0, ends) if kind == "ranges" else ends * 0
    is_in_range = (starts[:, None] <= np.arange(key_length)) & (
        np.arange(key_length) < ends[:, None]
    )
    is_visible = rng.random(shape) < 0.6
    is_visible[..., 0] = True
    mask, is_visible = {
        "": (None, np.array(True)),
        "lengths": (ends, is_in_range[:, None]),
        "ranges": (np.concatenate([ends, starts]), is_in_range[:, None]),
        "keys": (is_visible[:, 0], is_visible[:, :1]),
        "pairs": (is_visible, is_visible),
    }[kind]
    return None if mask is None else mask.astype(np.int32), np.broadcast_to(is_visible, shape)


def _attend(
    heads: list[Array], is_visible: Array, bias: Array | None, attributes: dict[str, Any]
) -> Array:
    query, key, value = heads
    scores = np.einsum("bhqc,bhkc->bhqk", query, key) * attributes.get("scale", _HEAD_SIZE**-0.5)
    scores += to_float64(bias) + ~is_visible[:, None] * attributes.get("mask_filter_value", -1e4)
    if attributes.get("unidirectional"):
        query_length, key_length = scores.shape[2:]
        is_causal = np.tri(query_length, key_length, key_length - query_length, bool)
        scores = np.where(is_causal, scores, -np.inf)
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    context = np.einsum("bhqk,bhkc->bqhc", weights / weights.sum(-1, keepdims=True), value)
    return np.asarray(context.reshape(*context.shape[:2], -1))


_SHARED_VARIANTS: dict[str, dict[str, Any]] = {
    "plain": {},
    "scale": {"scale": 0.2},
    "causal": {"unidirectional": 1},
    "lengths": {"mask_kind": "lengths"},
    "key-mask": {"mask_kind": "keys"},
    "pair-mask": {"mask_kind": "pairs", "mask_filter_value": -2.0},
    "attention-bias": {"has_attention_bias": True},
    "past": {"has_past": True, "unidirectional": 1, "mask_kind": "keys"},
    "value-size": {"value_size": 48},
}


@register_variants(
    "MultiHeadAttention",
    _SHARED_VARIANTS
    | {
        "no-bias": {"has_bias": False},
        "cross": {"extra_key_count": 4, "mask_kind": "keys"},
        "cached-cross": {"extra_key_count": 4, "has_bias": False, "is_key_split": True},
    },
)
def _create_multi_head_attention(
    run: Run,
    mask_kind: str = "",
    has_bias: bool = True,
    has_attention_bias: bool = False,
    has_past: bool = False,
    is_key_split: bool = False,
    extra_key_count: int = 0,
    value_size: int = _HIDDEN_SIZE,
    **attributes: Any,
) -> NodeData:
    batch_size, key_length = run.batch_size, run.length + extra_key_count
    query = run.create_input(batch_size, run.length, _HIDDEN_SIZE)
    key, value = (run.create_input(batch_size, key_length, n) for n in (_HIDDEN_SIZE, value_size))
    bias = run.create_weight(2 * _HIDDEN_SIZE + value_size, scale=has_bias)
    biases = np.split(to_float64(bias), [_HIDDEN_SIZE, 2 * _HIDDEN_SIZE])
    heads = [
        split_heads(x + b, _HEAD_COUNT) for x, b in zip((query, key, value), biases, strict=True)
    ]
    past = run.create_input(2, batch_size, _HEAD_COUNT, run.length + 1, _HEAD_SIZE)
    if has_past:
        heads[1:] = np.concatenate([past, heads[1:]], 3)
    if is_key_split:
        key, value = (split_heads(x, _HEAD_COUNT).copy() for x in (key, value))
    key_length = heads[1].shape[2]
    mask, is_visible = _create_mask(run, mask_kind, key_length)
    scores_shape = (1, _HEAD_COUNT, run.length, key_length)
    attention_bias = run.create_input(*scores_shape) if has_attention_bias else None
    inputs = {
        "query": query,
        "key": key,
        "value": value,
        "bias": bias if has_bias else None,
        "mask": mask,
        "attention_bias": attention_bias,
        "past_key": past[0] if has_past else None,
        "past_value": past[1] if has_past else None,
    }
    outputs = [_attend(heads, is_visible, attention_bias, attributes), *heads[1:] * has_past]
    return NodeData(inputs, outputs, "bias", {"num_heads": _HEAD_COUNT, **attributes})


@register_variants("Attention", _SHARED_VARIANTS | {"ranges": {"mask_kind": "ranges"}})
def _create_attention(
    run: Run,
    mask_kind: str = "",
    has_attention_bias: bool = False,
    has_past: bool = False,
    value_size: int | None = None,
    **attributes: Any,
) -> NodeData:
    sizes = [_HIDDEN_SIZE, _HIDDEN_SIZE, value_size or _HIDDEN_SIZE]
    x = run.create_input(run.batch_size, run.length, 20)
    weights, bias = run.create_weight(20, sum(sizes), scale=0.2), run.create_weight(sum(sizes))
    projections = np.split(to_float64(x) @ weights + bias, np.cumsum(sizes[:2]), -1)
    heads = [split_heads(projection, _HEAD_COUNT) for projection in projections]
    past = run.create_input(2, run.batch_size, _HEAD_COUNT, run.length + 1, _HEAD_SIZE)
    if has_past:
        heads[1:] = np.concatenate([past, heads[1:]], 3)
    key_length = heads[1].shape[2]
    mask, is_visible = _create_mask(run, mask_kind, key_length)
    scores_shape = (run.batch_size, 1, run.length, key_length)
    attention_bias = run.create_input(*scores_shape) if has_attention_bias else None
    inputs = {
        "x": x,
        "weights": weights,
        "bias": bias,
        "mask": mask,
        "past": past if has_past else None,
        "attention_bias": attention_bias,
    }
    y = _attend(heads, is_visible, attention_bias, attributes)
    attributes |= {"num_heads": _HEAD_COUNT, "qkv_hidden_sizes": value_size and sizes}
    return NodeData(
        inputs, [y, np.stack(heads[1:])] if has_past else [y], "weights bias", attributes
    )
