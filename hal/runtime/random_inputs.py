"""Generates inputs for a model. Masks, KV caches and audio are recognized by their input names."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from hal.descriptors import Array, TensorDesc, get_integer_range

_IMAGE_SIZE = 224
_SEQUENCE_LENGTH = 16
_AUDIO_LENGTH = 16_000
_AUDIO_NAME = re.compile("audio|wave|pcm|speech|input_values")
_CACHE_NAME = re.compile("past|cache")


def generate_random_inputs(descs: Sequence[TensorDesc], seed: int = 0) -> dict[str, Any]:
    """Return seeded inputs that most models accept: floats in 0..1, and small integers."""
    rng, shapes = np.random.default_rng(seed), _choose_shapes(descs)
    arrays = (_generate_array(desc, shapes[desc.name], rng) for desc in descs)
    return {d.name: [a] if d.sequence else a for d, a in zip(descs, arrays, strict=True)}


def _choose_shapes(descs: Sequence[TensorDesc]) -> dict[str, list[int]]:
    """Return a static shape for each of `descs`, by name.

    Masks are sized last, because a decoder's mask covers its cache and the new tokens.
    """
    dimension_sizes: dict[str, int] = {}
    shapes: dict[str, list[int]] = {}
    cache_length = token_count = 0
    for desc in sorted(descs, key=lambda desc: "mask" in desc.name.lower()):
        name, dims = desc.name.lower(), desc.shape or ()
        shape = shapes[desc.name] = []
        for axis, dim in enumerate(dims):
            size = _get_default_size(name, dims, axis)
            if "attention_mask" in name and "encoder" not in name and axis == len(dims) - 1:
                size = cache_length + token_count or size
            if isinstance(dim, str):
                low, high = desc.ranges.get(dim, (size, size))
                size = dimension_sizes.setdefault(dim, min(max(size, low), high))
            shape.append(dim if isinstance(dim, int) else size)
        if _CACHE_NAME.search(name) and "encoder" not in name and len(shape) > 2:
            dynamic_sizes = (n for n, dim in zip(shape[1:], dims[1:], strict=True) if n != dim)
            cache_length = next(dynamic_sizes, shape[-2])
        elif len(shape) in (2, 3) and "encoder" not in name and "mask" not in name:
            token_count = token_count or shape[1]
    return shapes


def _get_default_size(name: str, dims: Sequence[object], axis: int) -> int:
    if len(dims) < 4 and axis == len(dims) - 1 and _AUDIO_NAME.search(name):
        return _AUDIO_LENGTH
    if axis == 0:
        return 1
    is_image = len(dims) == 4 and {1, 3} & {*dims[1::2]} and not re.search("past|cache|mask", name)
    return _IMAGE_SIZE if is_image else _SEQUENCE_LENGTH


def _generate_array(desc: TensorDesc, shape: list[int], rng: np.random.Generator) -> Array:
    dtype, name = np.dtype(np.float32 if desc.dtype is None else desc.dtype), desc.name.lower()
    if dtype.kind == "O":
        return np.asarray(rng.choice(["a", "b", "c"], shape), object)
    if "attention_mask" in name and len(shape) == 2:  # ones, then up to a quarter of padding
        lengths = shape[1] - rng.integers(shape[1] // 4 + 1, size=(shape[0], 1))
        return (np.arange(shape[1]) < lengths).astype(dtype)
    is_scalar = all(size == 1 for size in shape)  # a count, rate or scale, which must not be zero
    if bounds := get_integer_range(dtype):
        low, high = bounds if dtype.itemsize == 1 or desc.quant else (0, 1)
        high = _SEQUENCE_LENGTH if "input_ids" in name else 0 if "token_type" in name else high
        if is_scalar and high:
            return np.ones(shape, dtype)
        return np.asarray(rng.integers(low, high, shape, endpoint=True)).astype(dtype)
    noise = rng.random(shape)
    return np.asarray(noise > 0.5 if dtype.kind == "b" else noise + is_scalar / 2, dtype)
