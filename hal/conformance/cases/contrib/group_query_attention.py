"""GroupQueryAttention. The formula visits one query at a time."""

from typing import Any

import numpy as np

from hal.conformance.cases.contrib.attention import split_heads
from hal.conformance.cases.contrib.layers import create_rotary_caches, rotate_pairs
from hal.conformance.cases.contrib.registry import NodeData, Run, register_variants, to_float64
from hal.descriptors import Array

_HEAD_COUNT, _KV_HEAD_COUNT, _HEAD_SIZE = 6, 2, 32
_ROTARY = {"do_rotary": 1}

_VARIANTS: dict[str, dict[str, Any]] = {
    "prompt": {"step": "prompt"},
    "prompt-without-past": {"step": "prompt", "has_past": False, "scale": 0.1},
    "packed-rotary-prompt": {"step": "prompt", "is_packed": True, **_ROTARY},
    "padded-prompt": {"step": "prompt", "is_ragged": True, **_ROTARY},
    "prompt-in-buffer": {"step": "prompt", "spare_count": 9},
    "decode": {},
    "fed-total-length": {"is_total_length_fed": True},
    "packed-rotary-decode": {"is_packed": True, **_ROTARY},
    "ragged-decode": {"is_ragged": True, "rotary_interleaved": 1, **_ROTARY},
    "decode-in-buffer": {"spare_count": 4, "is_ragged": True, **_ROTARY},
    "continuation": {"step": "continuation", "pair_count": 8, **_ROTARY},
    "window-prompt": {"step": "prompt", "local_window_size": 2},
    "window-decode": {"local_window_size": 3, "is_ragged": True},
    "softcap": {"step": "continuation", "softcap": 1.5},
    "position-ids": {"has_position_ids": True, **_ROTARY},
    "attention-bias": {"step": "continuation", "has_bias": True},
    "bias-after-softcap": {"has_bias": True, "softcap": 1.5},
    "head-sink": {"step": "prompt", "has_sink": True},
    "smooth-softmax": {"smooth_softmax": 1},
}


@register_variants("GroupQueryAttention", _VARIANTS)
def _create_group_query_attention(
    run: Run,
    step: str = "decode",
    has_past: bool = True,
    is_packed: bool = False,
    is_ragged: bool = False,
    spare_count: int = 0,
    pair_count: int = _HEAD_SIZE // 2,
    has_position_ids: bool = False,
    has_bias: bool = False,
    has_sink: bool = False,
    is_total_length_fed: bool = False,
    **attributes: Any,
) -> NodeData:
    """`spare_count` adds unused positions to the past. `is_ragged` shortens all rows but one."""
    batch_size = 1 if step == "continuation" else run.batch_size  # as ONNX Runtime requires
    length, past_length = 1 if step == "decode" else run.length, run.length + 2
    past_length = 0 if step == "prompt" else past_length
    total_length = past_length + length
    key_counts = total_length - np.arange(batch_size) * is_ragged
    starts = key_counts * 0 if step == "prompt" else key_counts - length
    head_counts = (_HEAD_COUNT, _KV_HEAD_COUNT, _KV_HEAD_COUNT)
    projections = [run.create_input(batch_size, length, n * _HEAD_SIZE) for n in head_counts]
    for projection in projections[1:]:  # Engines differ on whether they cache the padding.
        projection[starts[:, None] + np.arange(length) >= key_counts[:, None]] = 0
    query, key, value = map(split_heads, map(to_float64, projections), head_counts)
    past = run.create_input(2, batch_size, _KV_HEAD_COUNT, past_length + spare_count, _HEAD_SIZE)
    cosines, sines = create_rotary_caches(run, pair_count)
    positions = starts[:, None] + np.arange(length)
    if has_position_ids:
        positions = run.input_rng.integers(0, len(cosines), positions.shape)
    if is_rotary := "do_rotary" in attributes:
        angles = cosines[positions[:, None]], sines[positions[:, None]]
        is_interleaved = "rotary_interleaved" in attributes
        query, key = (rotate_pairs(x, *angles, is_interleaved) for x in (query, key))
    bias = run.create_input(1, _HEAD_COUNT, length, total_length) * has_bias
    sinks = run.create_weight(_HEAD_COUNT) * has_sink

    present = np.zeros((*past.shape[:3], max(total_length, past.shape[3]), _HEAD_SIZE))
    for row, start in enumerate(starts):
        present[:, row, :, :start] = past[:, row, :, :start]
        present[:, row, :, start : start + length] = key[row], value[row]
    y = np.zeros((batch_size, length, _HEAD_COUNT, _HEAD_SIZE))
    for row, index, head in np.ndindex(y.shape[:3]):
        end = min(starts[row] + index + 1, key_counts[row])
        visible = slice(max(end - attributes.get("local_window_size", end), 0), end)
        keys, values = present[:, row, head * _KV_HEAD_COUNT // _HEAD_COUNT, visible]
        scores = keys @ query[row, head, index] * attributes.get("scale", _HEAD_SIZE**-0.5)
        if softcap := attributes.get("softcap"):
            scores = softcap * np.tanh(scores / softcap)
        weights = np.exp(scores + bias[0, head, index, visible])
        sink_weight = np.exp(float(sinks[head])) * (has_sink or "smooth_softmax" in attributes)
        y[row, index, head] = weights @ values / (weights.sum() + sink_weight)

    inputs: dict[str, Array | None] = {
        "query": np.concatenate(projections, -1) if is_packed else projections[0],
        "key": None if is_packed else projections[1],
        "value": None if is_packed else projections[2],
        "past_key": past[0] if has_past else None,
        "past_value": past[1] if has_past else None,
        "seqlens_k": (key_counts - 1).astype(np.int32),
        "total_length": np.array(total_length, np.int32),
        "cosines": cosines if is_rotary else None,
        "sines": sines if is_rotary else None,
        "position_ids": positions if has_position_ids else None,
        "attention_bias": bias if has_bias else None,
        "head_sink": sinks if has_sink else None,
    }
    attributes |= {"num_heads": _HEAD_COUNT, "kv_num_heads": _KV_HEAD_COUNT}
    outputs = [y.reshape(batch_size, length, -1), *present]
    length_name = None if is_total_length_fed else "total_length"
    return NodeData(
        inputs, outputs, "total_length cosines sines head_sink", attributes, length_name
    )
