"""Converts the types that ONNX Runtime's numpy interface lacks, such as bfloat16 and int4."""

import ctypes
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from hal.plugin import Array, Artifact, TensorDesc
from hal_cpu.ort.session import ort

# dtype name -> (ONNX element type, bit width)
_EXTENSION_TYPES = {
    "bfloat16": (16, 16),
    "float8_e4m3fn": (17, 8),
    "float8_e4m3fnuz": (18, 8),
    "float8_e5m2": (19, 8),
    "float8_e5m2fnuz": (20, 8),
    "uint4": (21, 4),
    "int4": (22, 4),
    "float4_e2m1fn": (23, 4),
    "float8_e8m0fnu": (24, 8),
    "uint2": (25, 2),
    "int2": (26, 2),
}


def is_numpy_tensor(desc: TensorDesc) -> bool:
    """Return whether `desc` is a required tensor of one of numpy's built-in types."""
    return desc.dtype is not None and not (
        desc.sequence or desc.optional or _has_extension_type(desc)
    )


def _has_extension_type(desc: TensorDesc) -> bool:
    return desc.dtype is not None and desc.dtype.name in _EXTENSION_TYPES


def get_widened_outputs(inputs: Sequence[TensorDesc], outputs: Sequence[TensorDesc]) -> list[str]:
    """Return the names of the outputs that a session must return as float32, which is lossless.

    Only the OrtValue interface returns extension types, and it cannot pass strings or sequences.
    """
    descs = (*inputs, *outputs)
    if all(
        _has_extension_type(d) or (is_numpy_tensor(d) and d.dtype != np.dtype(object))
        for d in descs
    ):
        return []
    return [desc.name for desc in outputs if _has_extension_type(desc)]


def run_session(
    session: Any, artifact: Artifact, inputs: Sequence[Any], run_options: Any
) -> list[Any]:
    """Run `session` on inputs of any type, and return outputs that the caller owns."""
    widened_names = get_widened_outputs(artifact.inputs, artifact.outputs)
    uses_ort_values = not widened_names and any(map(_has_extension_type, artifact.outputs))
    feed = {
        desc.name: _to_ort_value(value) if uses_ort_values or _has_extension_type(desc) else value
        for desc, value in zip(artifact.inputs, inputs, strict=True)
        if value is not None
    }
    names = [desc.name for desc in artifact.outputs]
    if not uses_ort_values:
        pairs = zip(session.run(names, feed, run_options), artifact.outputs, strict=True)
        return [
            v.astype(desc.dtype) if desc.name in widened_names else _copy_arrays(v)
            for v, desc in pairs
        ]
    results = session.run_with_ort_values(names, feed, run_options)
    return [
        _from_ort_value(value, desc) for value, desc in zip(results, artifact.outputs, strict=True)
    ]


def _copy_arrays(value: Any) -> Any:
    if isinstance(value, list):
        return [_copy_arrays(item) for item in value]
    return value.copy() if isinstance(value, np.ndarray) else value


def _to_ort_value(array: Array) -> Any:
    if array.dtype.name not in _EXTENSION_TYPES:
        return ort.OrtValue.ortvalue_from_numpy(array)
    onnx_type, bit_width = _EXTENSION_TYPES[array.dtype.name]
    data = array.reshape(-1).view(np.uint8)
    if bit_width < 8:  # numpy uses a byte per element. ONNX packs them, starting at the low bits
        data = np.packbits(np.unpackbits(data[:, None], 1, bit_width, "little"), bitorder="little")
    value = ort.OrtValue.ortvalue_from_shape_and_type(array.shape, onnx_type)
    if data.size:
        ctypes.memmove(value.data_ptr(), data.ctypes.data, data.size)
    return value


def _from_ort_value(value: Any, desc: TensorDesc) -> Array:
    if desc.dtype is None or not _has_extension_type(desc):
        return np.array(value.numpy())
    bit_width, shape = _EXTENSION_TYPES[desc.dtype.name][1], tuple(value.shape())
    element_count = math.prod(shape)
    data = np.empty(-(-element_count * bit_width // 8), np.uint8)
    if element_count:
        ctypes.memmove(data.ctypes.data, value.data_ptr(), data.size)
    if bit_width < 8:
        element_bits = np.unpackbits(
            data, count=element_count * bit_width, bitorder="little"
        ).reshape(element_count, bit_width)
        data = np.packbits(element_bits, 1, "little")
    return data.view(desc.dtype).reshape(shape)
