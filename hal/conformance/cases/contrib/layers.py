"""The Gelu forms, the layer normalizations and RotaryEmbedding."""

import math
from typing import Any

import numpy as np

from hal.conformance.cases.contrib.registry import NodeData, Run, register_variants, to_float64
from hal.descriptors import Array

_HIDDEN_SIZE = 24
_MAX_POSITIONS = 40


@register_variants("Gelu", {"plain": {}})
@register_variants("BiasGelu", {"plain": {"has_bias": True}})
@register_variants("FastGelu", {"plain": {}, "bias": {"has_bias": True}})
@register_variants("QuickGelu", {"plain": {}, "alpha": {"alpha": 1.0}})
def _create_gelu(run: Run, has_bias: bool = False, alpha: float | None = None) -> NodeData:
    x = run.create_input(run.batch_size, run.length, _HIDDEN_SIZE) * 3
    bias = run.create_weight(_HIDDEN_SIZE) if has_bias else None
    z = to_float64(x) + to_float64(bias)
    if run.op_type == "QuickGelu":
        y = z / (1 + np.exp(-(alpha or 1.702) * z))
    elif run.op_type == "FastGelu":
        y = z / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (z + 0.044715 * z**3)))
    else:
        y = z / 2 * (1 + np.vectorize(math.erf)(z / math.sqrt(2)))
    return NodeData({"x": x, "bias": bias}, [y], "bias", {"alpha": alpha})


def _standardize(x: Array, epsilon: float, *, is_centered: bool, axis_count: int = 1) -> Array:
    axes = tuple(range(-axis_count, 0))
    x = x - x.mean(axes, keepdims=True) if is_centered else x
    return np.asarray(x / np.sqrt((x * x).mean(axes, keepdims=True) + epsilon))


_SKIP_VARIANTS: dict[str, dict[str, Any]] = {
    "plain": {},
    "bias-and-sum": {"has_bias": True, "has_sum": True, "epsilon": 0.25},
    "broadcast-skip": {"is_skip_shared": True, "has_sum": True},
    "large-values": {"magnitude": 300},  # Their squares overflow float16.
}


@register_variants("SkipLayerNormalization", _SKIP_VARIANTS)
@register_variants("SkipSimplifiedLayerNormalization", _SKIP_VARIANTS)
def _create_skip_normalization(
    run: Run,
    has_bias: bool = False,
    has_sum: bool = False,
    is_skip_shared: bool = False,
    magnitude: int = 1,
    epsilon: float | None = None,
) -> NodeData:
    is_centered = run.op_type == "SkipLayerNormalization"
    x = run.create_input(run.batch_size, run.length, _HIDDEN_SIZE) * magnitude
    skip = run.create_input(*x.shape[is_skip_shared:])
    gamma = run.create_weight(_HIDDEN_SIZE)
    beta = run.create_weight(_HIDDEN_SIZE) if is_centered and has_bias else None
    bias = run.create_weight(_HIDDEN_SIZE) if has_bias else None
    total = to_float64(x) + skip + to_float64(bias)
    y = _standardize(total, epsilon or 1e-12, is_centered=is_centered) * gamma + to_float64(beta)
    parameters = {"beta": beta, "bias": bias} if is_centered else {"bias": bias}
    return NodeData(
        {"x": x, "skip": skip, "gamma": gamma, **parameters},
        [y, None, None, total] if has_sum else [y],
        "gamma beta bias",
        {"epsilon": epsilon},
    )


@register_variants(
    "SimplifiedLayerNormalization",
    {"plain": {}, "two-axes": {"axis": 1, "epsilon": 0.25}, "large-values": {"magnitude": 300}},
)
def _create_simplified_normalization(
    run: Run, axis: int | None = None, epsilon: float | None = None, magnitude: int = 1
) -> NodeData:
    x = run.create_input(run.batch_size, 4, _HIDDEN_SIZE) * magnitude
    scale = run.create_weight(*x.shape[axis or -1 :])
    y = _standardize(to_float64(x), epsilon or 1e-5, is_centered=False, axis_count=scale.ndim)
    return NodeData(
        {"x": x, "scale": scale}, [y * scale], "scale", {"axis": axis, "epsilon": epsilon}
    )


@register_variants(
    "EmbedLayerNormalization",
    {"bert": {}, "no-segments": {"is_bert": False}, "position-ids": {"has_position_ids": True}},
)
def _create_embedding(run: Run, is_bert: bool = True, has_position_ids: bool = False) -> NodeData:
    shape, rng = (run.batch_size, run.length), run.input_rng
    words, positions, segments = (run.create_weight(n, _HIDDEN_SIZE) for n in (50, 16, 2))
    gamma, beta = run.create_weight(2, _HIDDEN_SIZE)
    word_ids, segment_ids = (rng.integers(0, n, shape, np.int32) for n in (50, 2))
    position_ids = rng.integers(0, 16, (1, run.length), np.int32)
    token_counts = rng.integers(1, run.length + 1, run.batch_size, np.int32)
    mask = (np.arange(run.length) < token_counts[:, None]).astype(np.int32)
    total = to_float64(words[word_ids]) + (segments[segment_ids] if is_bert else 0)
    total += positions[position_ids] if has_position_ids else positions[: run.length]
    inputs = {
        "word_ids": word_ids,
        "segment_ids": segment_ids if is_bert else None,
        "words": words,
        "positions": positions,
        "segments": segments if is_bert else None,
        "gamma": gamma,
        "beta": beta,
        "mask": mask if is_bert else None,
        "position_ids": position_ids if has_position_ids else None,
    }
    y = _standardize(total, 1e-12, is_centered=True) * gamma + beta
    outputs = [y, token_counts if is_bert else token_counts * 0, *[total] * has_position_ids]
    return NodeData(inputs, outputs, "words positions segments gamma beta")


def create_rotary_caches(run: Run, pair_count: int) -> tuple[Array, Array]:
    """Return the cosines and sines of random angles."""
    angles = run.constant_rng.uniform(-math.pi, math.pi, (_MAX_POSITIONS, pair_count))
    return np.cos(angles).astype(run.dtype), np.sin(angles).astype(run.dtype)


def rotate_pairs(x: Array, cosines: Array, sines: Array, is_interleaved: bool) -> Array:
    """Multiply pairs of leading channels, as complex numbers, by `cosines + i * sines`."""
    count, y = cosines.shape[-1], x.astype(np.float64)
    real, imaginary = (
        (slice(0, 2 * count, 2), slice(1, 2 * count, 2))
        if is_interleaved
        else (slice(count), slice(count, 2 * count))
    )
    products = (y[..., real] + 1j * y[..., imaginary]) * (cosines + 1j * to_float64(sines))
    y[..., real], y[..., imaginary] = products.real, products.imag
    return y


@register_variants(
    "RotaryEmbedding",
    {
        "plain": {},
        "interleaved": {"is_interleaved": True},
        "offset": {"has_offset": True},
        "head-axis": {"has_head_axis": True},
        "partial": {"channel_count": 8},
        "partial-interleaved": {"channel_count": 8, "is_interleaved": True, "has_head_axis": True},
    },
)
def _create_rotary_embedding(
    run: Run,
    is_interleaved: bool = False,
    has_offset: bool = False,
    has_head_axis: bool = False,
    channel_count: int | None = None,
) -> NodeData:
    x = run.create_input(run.batch_size, run.length, 4, 16)
    cosines, sines = create_rotary_caches(run, (channel_count or 16) // 2)
    ids = run.input_rng.integers(0, 30, 1 if has_offset else x.shape[:2])
    positions = (ids + np.arange(run.length) if has_offset else ids)[..., None]
    y = rotate_pairs(x, cosines[positions], sines[positions], is_interleaved)
    x, y = (
        a.swapaxes(1, 2).copy() if has_head_axis else a.reshape(*a.shape[:2], -1) for a in (x, y)
    )
    attributes = {
        "interleaved": int(is_interleaved),
        "rotary_embedding_dim": channel_count,
        "num_heads": channel_count and 4,
    }
    inputs = {"x": x, "position_ids": ids, "cosines": cosines, "sines": sines}
    return NodeData(inputs, [y], "cosines sines", attributes)
