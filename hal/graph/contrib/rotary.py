"""RotaryEmbedding, and the rotation that GroupQueryAttention shares with it."""

from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from hal.errors import DeclineError
from hal.graph.contrib.builder import MAX_INDEX, ExpansionBuilder, Size
from hal.graph.contrib.definition import ContribOperator, infer_like_first_input


class Rotation(NamedTuple):
    """Rotates pairs of channels: `x * cosines + x[..., partners] * signed_sines`."""

    cosines: ir.Value
    signed_sines: ir.Value
    partners: ir.Value
    channel_count: int
    """The number of leading channels of a head that are rotated."""

    def apply(self, builder: ExpansionBuilder, x: ir.Value, head_size: Size) -> ir.Value:
        """Rotate `x`, which has rank 4 and the channels of a head on its last axis."""
        if isinstance(head_size, int) and head_size < self.channel_count:
            raise DeclineError(
                f"its input 'cos_cache' rotates {self.channel_count} channels, "
                f"but a head has {head_size}"
            )
        is_partial = head_size != self.channel_count
        leading = builder.slice(x, 3, 0, self.channel_count) if is_partial else x
        swapped = builder.add("Gather", x, self.partners, axis=3)
        rotated = builder.add(
            "Add",
            builder.add("Mul", leading, self.cosines),
            builder.add("Mul", swapped, self.signed_sines),
        )
        if not is_partial:
            return rotated
        return builder.add("Concat", rotated, builder.slice(x, 3, self.channel_count), axis=3)


def get_pair_count(builder: ExpansionBuilder) -> int:
    """Return the number of channel pairs for which the caches have an angle."""
    builder.require_inputs("cos_cache", "sin_cache")
    pair_count = builder.get_size("cos_cache", 1)
    if not isinstance(pair_count, int) or not pair_count:
        raise DeclineError("the last dimension of its input 'cos_cache' must be static and nonzero")
    return pair_count


def create_rotation(
    builder: ExpansionBuilder, positions: ir.Value, *, is_interleaved: bool
) -> Rotation:
    """Look up the angles of int32 `positions`, which broadcast to the first three axes of `x`."""
    pair_count = get_pair_count(builder)
    channels = np.arange(2 * pair_count, dtype=np.int32)
    if is_interleaved:
        pairs, partners = channels // 2, channels ^ 1
    else:
        pairs, partners = channels % pair_count, np.roll(channels, pair_count)
    cosines, sines = (
        builder.add("Gather", builder.widen(builder.gather_rows(cache, positions)), pairs, axis=3)
        for cache in builder.require_inputs("cos_cache", "sin_cache")
    )
    signed_sines = builder.add("Mul", sines, np.sign(channels - partners).astype(np.float32))
    return Rotation(cosines, signed_sines, builder.constant(partners), len(channels))


def read_position_ids(builder: ExpansionBuilder) -> ir.Value:
    """Return the input `position_ids` as int32. A position that overflows stays out of range."""
    positions = builder.inputs["position_ids"]
    narrowed = builder.cast(positions, np.int32)
    is_exact = builder.add("Equal", builder.cast(narrowed, np.int64), positions)
    return builder.add("Where", is_exact, narrowed, MAX_INDEX)


def _expand_rotary_embedding(builder: ExpansionBuilder) -> list[ir.Value]:
    builder.require_defaults(is_packed_batching=0)
    x, has_head_axis = builder.widen(builder.inputs["input"]), builder.get_rank("input", 3, 4) == 4
    channel_count, hidden_size = 2 * get_pair_count(builder), builder.get_size("input", -1)
    if builder.attrs.get("rotary_embedding_dim", 0) not in (0, channel_count):
        raise DeclineError("its attribute 'rotary_embedding_dim' is not twice the caches' width")
    head_size: Size = channel_count
    if has_head_axis:
        head_size = hidden_size
    elif builder.attrs.get("num_heads") or builder.attrs.get("rotary_embedding_dim"):
        head_count = builder.get_positive_attribute("num_heads")
        head_size = builder.compute_size("Div", hidden_size, head_count)
    is_partial = isinstance(head_size, int) and head_size > channel_count
    if is_partial and not builder.attrs.get("rotary_embedding_dim"):
        raise DeclineError("a partial rotation requires the attribute 'rotary_embedding_dim'")

    length = builder.get_size("input", -2)
    positions = read_position_ids(builder)
    batch_size: Size = 1
    if builder.get_rank("position_ids", 0, 1, 2) == 2:
        batch_size = builder.get_size("position_ids", 0)
    else:  # a single offset
        positions = builder.add("Add", builder.reshape(positions, []), builder.create_range(length))
    positions = builder.add_with_axes(
        "Unsqueeze", builder.reshape(positions, [batch_size, length]), [1 if has_head_axis else 2]
    )
    is_interleaved = builder.attrs.get("interleaved") == 1
    rotation = create_rotation(builder, positions, is_interleaved=is_interleaved)
    if has_head_axis:
        return [rotation.apply(builder, x, head_size)]
    heads = builder.reshape(
        x, [0, 0, builder.compute_size("Div", hidden_size, head_size), head_size]
    )
    return [builder.reshape(rotation.apply(builder, heads, head_size), [0, 0, hidden_size])]


OPERATORS = (
    ContribOperator(
        "RotaryEmbedding",
        "input position_ids cos_cache sin_cache",
        # ONNX Runtime's kernels ignore `scale`.
        "interleaved is_packed_batching num_heads rotary_embedding_dim scale",
        infer_like_first_input,
        _expand_rotary_embedding,
    ),
)
