"""Reads the parameters of QuantizeLinear and DequantizeLinear nodes."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from hal.plugin import Array
from hal_cpu.ort.optimizers.matching import get_input, resolve_constant

_TYPES = ir.DataType
BYTE_TYPES = _TYPES.INT8, _TYPES.UINT8
_ACTIVATION_TYPES = *BYTE_TYPES, _TYPES.INT16, _TYPES.UINT16
_MIN_SCALE, _MAX_SCALE = 2.0**-126, 2.0**100
"""Within this range, dequantizing and quantizing again returns the same integers."""


@dataclass(frozen=True)
class QuantizationParameters:
    """Constant parameters with positive float32 scales, per tensor or per axis."""

    dtype: ir.DataType | None
    scales: Array
    scale: float
    """The largest of `scales`."""
    zero_points: Array
    axis: int

    @property
    def is_per_tensor(self) -> bool:
        """Whether these are 8-bit or 16-bit integers with one scale, as every optimizer assumes."""
        return self.dtype in _ACTIVATION_TYPES and self.scales.size == 1


def read_parameters(node: Any) -> QuantizationParameters | None:
    """Return the parameters of `node`, or None if they have any other form."""
    scales, zero_point = resolve_constant(node.inputs[1]), get_input(node, 2)
    zero_points = np.zeros((), np.int32) if zero_point is None else resolve_constant(zero_point)
    if scales is None or zero_points is None or scales.dtype != np.float32 or scales.ndim > 1:
        return None
    values = scales.ravel().tolist()  # faster than numpy for the usual single scale
    if not values or not all(_MIN_SCALE <= value <= _MAX_SCALE for value in values):
        return None
    integers, floats = node.inputs[0], node.outputs[0]
    if node.op_type == "QuantizeLinear":
        integers, floats = floats, integers
    if floats.dtype not in (None, _TYPES.FLOAT) or node.attributes.get_int("block_size", 0):
        return None
    if node.attributes.get_int("precision", 0) not in (0, _TYPES.FLOAT):
        return None
    dtype = integers.dtype or (zero_point.dtype if zero_point else None)
    axis = node.attributes.get_int("axis", 1)
    return QuantizationParameters(dtype, scales, max(values), zero_points, axis)


def read_per_tensor_parameters(node: Any) -> QuantizationParameters | None:
    """Return the parameters of `node` if `is_per_tensor` holds for them, else None."""
    parameters = read_parameters(node)
    return parameters if parameters and parameters.is_per_tensor else None
