"""Equivalent nodes that ONNX Runtime computes correctly, for the forms that are declined."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from hal.plugin import (
    Mapper,
    Op,
    create_window_attributes,
    is_float,
    read_window_axes,
    resolve_window_axes,
)
from hal_cpu.ort.known_bugs import CONVOLUTION_TYPES, POOL_TYPES, is_dilated
from hal_cpu.ort.resize import decompose_resize
from hal_cpu.ort.tree_classifier import ML_DOMAIN, rewrite_classifier


def rewrite_operator(op: Op, mapper: Mapper) -> Any:
    """Return the values that replace the outputs of `op`, or None if it has no rewrite."""
    function = _REWRITES.get(f"{op.domain}.{op.type}" if op.domain else op.type)
    mapper.opset = op.opsets[""]
    results = function(op, mapper) if function else None
    return results and [new for new, old in zip(results, op.outputs, strict=True) if old]


def _rewrite_window(op: Op, mapper: Mapper) -> Any:
    if op.attrs["auto_pad"].startswith("SAME"):
        pads = _compute_same_pads(op)
        return pads and mapper.repeat(auto_pad=None, ceil_mode=None, pads=pads)
    if op.attrs.get("ceil_mode"):
        return _remove_ceil_mode(op, mapper)
    counts_padding = op.attrs.get("count_include_pad") and any(op.attrs.get("pads", ()))
    if counts_padding and (is_dilated(op) or not op.quantized):
        padded = _pad_input(op, mapper, op.attrs["pads"], 0)
        return None if padded is None else mapper.repeat(padded, pads=None, count_include_pad=None)
    if op.type == "AveragePool" and op.quantized:
        if "dilations" in op.attrs and not is_dilated(op):
            return mapper.repeat(dilations=None)
        # Negating is exact, and keeps ONNX Runtime from fusing the group.
        return [mapper.add("Neg", *mapper.repeat(mapper.add("Neg", op.inputs[0])))]
    if op.type == "MaxPool" and len(op.outputs) == 1 and "pads" in op.attrs:
        padded = _pad_input(op, mapper, op.attrs["pads"], -math.inf)
        return None if padded is None else mapper.repeat(padded, pads=None)
    return None


def _remove_ceil_mode(op: Op, mapper: Mapper) -> Any:
    """Replace `ceil_mode` with end padding up to the last window that starts in the input."""
    axes = [axis.pad_for_ceil_mode() for axis in read_window_axes(op.attrs)]
    pads = create_window_attributes(axes)["pads"]
    removed_attributes = {"auto_pad": None, "ceil_mode": None}
    if not op.attrs.get("count_include_pad"):
        return mapper.repeat(pads=pads, **removed_attributes)
    # In ONNX's test cases, only a dilated window counts elements beyond the explicit padding.
    explicit_pads = pads if is_dilated(op) else op.attrs.get("pads", [0] * len(pads))
    counted_pads = list(map(min, pads, explicit_pads))
    if (padded := _pad_input(op, mapper, counted_pads, 0)) is None:
        return None
    uncounted_pads = [total - counted for total, counted in zip(pads, counted_pads, strict=True)]
    return mapper.repeat(padded, pads=uncounted_pads, count_include_pad=None, **removed_attributes)


def _pad_input(op: Op, mapper: Mapper, pads: list[int], value: float) -> Any:
    """Return the input of the pool `op` padded with `value`, or None if Pad does not support it."""
    dtype, rank = np.dtype("float32") if op.quantized else op.inputs[0].dtype, len(pads) // 2
    if op.opset < 11 or dtype is None or not is_float(dtype):
        return None
    widths = mapper.constant([0, 0, *pads[:rank], 0, 0, *pads[rank:]])
    return mapper.add("Pad", op.inputs[0], widths, mapper.constant(value, dtype))


def _compute_same_pads(op: Op) -> list[int] | None:
    """Return the explicit `pads` for SAME padding, or None if they depend on a dynamic size."""
    weights = op.input(3 if op.type == "QLinearConv" else 1)
    kernel: Any = op.attrs.get("kernel_shape") or (weights and weights.shape and weights.shape[2:])
    if not kernel or not all(isinstance(size, int) for size in kernel):
        return None
    sizes: Any = (op.inputs[0].shape or ())[2:] or [None] * len(kernel)
    for size, axis in zip(sizes, read_window_axes(op.attrs, kernel), strict=True):
        if not isinstance(size, int) and axis.stride > 1 and axis.kernel_size > 1:
            return None
    static_sizes = [size if isinstance(size, int) else 1 for size in sizes]
    return create_window_attributes(resolve_window_axes(op.attrs, static_sizes, kernel))["pads"]


def _rewrite_batch_first_layout(op: Op, mapper: Mapper) -> Any:
    if not op.attrs.get("layout"):
        return None
    inputs = [
        mapper.add("Transpose", x, perm=[1, 0, 2]) if x and index in (0, 5, 6) else x
        for index, x in enumerate(op.inputs)
    ]
    results = enumerate(mapper.repeat(*inputs, layout=None))
    return [mapper.add("Transpose", y, perm=[1, 0, 2] if i else [2, 0, 1, 3]) for i, y in results]


def _cast_pad_axes(op: Op, mapper: Mapper) -> Any:
    axes = op.input(3)
    if axes is None or axes.constant is None or axes.dtype == "int64":
        return None
    return mapper.repeat(*op.inputs[:3], mapper.constant(axes.constant, "int64"))


def _expand_rotary_caches(op: Op, mapper: Mapper) -> Any:
    x, *caches = op.inputs
    batch = mapper.add("Shape", x, end=1)
    shape = mapper.add("Concat", batch, mapper.constant([1, 1]), axis=0)
    return mapper.repeat(x, *(mapper.add("Expand", cache, shape) for cache in caches))


def _compute_in_float64(op: Op, mapper: Mapper) -> Any:
    """Rewrite a float32 `op` to run in float64, in which DFT and STFT are no slower."""
    if op.inputs[0].dtype != "float32":
        return None
    inputs = [mapper.cast(x, "float64") if x and x.dtype == "float32" else x for x in op.inputs]
    return [mapper.cast(y, "float32") for y in mapper.repeat(*inputs)]


def _set_builtin_locale(op: Op, mapper: Mapper) -> Any:
    """Set the `locale` attribute of `op` to C.UTF-8, unless it has one.

    C.UTF-8 maps case like the default, en_US.UTF-8, and needs no language pack.
    """
    return None if "locale" in op.attrs else mapper.repeat(locale="C.UTF-8")


_REWRITES: dict[str, Callable[[Op, Mapper], Any]] = {
    **dict.fromkeys((*CONVOLUTION_TYPES, *POOL_TYPES), _rewrite_window),
    **dict.fromkeys(("GRU", "LSTM", "RNN"), _rewrite_batch_first_layout),
    **dict.fromkeys(("DFT", "STFT"), _compute_in_float64),
    "Pad": _cast_pad_axes,
    "Resize": decompose_resize,
    "RotaryEmbedding": _expand_rotary_caches,
    "StringNormalizer": _set_builtin_locale,
    f"{ML_DOMAIN}.TreeEnsembleClassifier": rewrite_classifier,
}
