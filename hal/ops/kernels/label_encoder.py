"""LabelEncoder, for which `onnx.reference` ignores `default_tensor` if the values are a list."""

from __future__ import annotations

from typing import Any

import numpy as np

from hal.descriptors import Array
from hal.ops.kernels.evaluator import register_kernel

_ATTRIBUTE_DTYPES = {"float": np.float32, "int64": np.int64, "string": object}


@register_kernel("LabelEncoder", domain="ai.onnx.ml")
def encode_labels(x: Array, **attributes: Any) -> Array:
    if classes := attributes.get("classes_strings"):  # Opset 1: strings to or from indices.
        pair = np.array(classes, object), np.arange(len(classes), dtype=np.int64)
        keys, values = pair if x.dtype.kind in "OU" else pair[::-1]
    else:
        keys, values = _get_column(attributes, "keys"), _get_column(attributes, "values")
    default_name = {"f": "default_float", "i": "default_int64"}.get(
        values.dtype.kind, "default_string"
    )
    default = np.asarray(attributes.get("default_tensor", attributes[default_name])).item()
    table = dict(zip(map(_get_lookup_key, keys.tolist()), values.tolist(), strict=True))
    results = [table.get(_get_lookup_key(key), default) for key in x.ravel().tolist()]
    return np.array(results, object if values.dtype.kind == "U" else values.dtype).reshape(x.shape)


def _get_column(attributes: dict[str, Any], prefix: str) -> Array:
    for name, dtype in _ATTRIBUTE_DTYPES.items():
        if items := attributes.get(f"{prefix}_{name}s"):
            return np.array(items, dtype)
    return np.ravel(attributes[f"{prefix}_tensor"])


def _get_lookup_key(key: Any) -> Any:
    """Return None for NaN, so that a NaN key matches every NaN input, or else `key`."""
    return None if key != key else key
