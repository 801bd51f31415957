"""A TFLite tensor during conversion: its ONNX value in either layout, and its quantization.

TFLite is channels-last (NHWC) and ONNX's convolutions are channels-first (NCHW); the two names are
used here for any rank. A tensor stays in its producer's layout until a consumer needs the other, so
a chain of convolutions and layout-independent operators has Transposes only at its ends.
"""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field, replace

import numpy as np
from onnx_ir import Value

from hal.descriptors import Array, QuantParams, get_integer_range
from hal.errors import DeclineError
from hal.formats.tflite.emitter import Emitter, get_dtype, get_shape, set_type
from hal.formats.tflite.records import Quantization, Shape, TensorInfo
from hal.graph.value_info import get_constant

_MIN_SCALE = np.finfo(np.float32).tiny


def get_nchw_perm(rank: int) -> list[int]:
    """Return the permutation from NHWC to NCHW."""
    return [0, rank - 1, *range(1, rank - 1)]


def get_nhwc_perm(rank: int) -> list[int]:
    """Return the permutation from NCHW to NHWC."""
    return [0, *range(2, rank), 1]


@dataclass(eq=False)
class Tensor:
    """A TFLite tensor and what represents it: ONNX values, a resource handle or complex parts."""

    info: TensorInfo
    values: dict[bool, Value] = field(default_factory=dict)
    """The value in each layout, keyed by whether it is NCHW. The producer's layout is first."""
    handle: Hashable = None
    """The key of the variable or hash table that a resource tensor refers to."""
    complex_parts: tuple[Tensor, Tensor] | None = None
    """The real and imaginary parts of a complex tensor. Engines have no complex kernels."""

    @classmethod
    def from_value(cls, info: TensorInfo, value: Value, nchw: bool = False) -> Tensor:
        """Create a tensor whose producer computed `value`."""
        return cls(info, {nchw: value})

    @property
    def native_value(self) -> Value:
        """The value in its producer's layout."""
        if not self.values:
            kind = "complex" if self.complex_parts else "a resource handle or a tensor list"
            raise DeclineError(f"tensor {self.info.name!r} is {kind}")
        return next(iter(self.values.values()))

    @property
    def is_nchw(self) -> bool:
        """Whether `native_value` is NCHW."""
        return next(iter(self.values), False)

    @property
    def shape(self) -> Shape:
        """The NHWC shape."""
        shape = get_shape(self.native_value)
        if shape is None:
            raise DeclineError(f"tensor {self.info.name!r} has a dynamic rank")
        return tuple(shape[axis] for axis in get_nhwc_perm(len(shape))) if self.is_nchw else shape

    @property
    def rank(self) -> int:
        """The number of dimensions."""
        return len(self.shape)

    @property
    def constant(self) -> Array | None:
        """The NHWC data, or None if the tensor is not constant."""
        array = get_constant(self.native_value) if self.values else None
        if array is not None and self.is_nchw:
            return array.transpose(get_nhwc_perm(array.ndim))
        return array

    @property
    def quant(self) -> Quantization | None:
        """The quantization, or None if the tensor is not quantized."""
        return get_quantization(self.info)

    @property
    def has_same_element_order(self) -> bool:
        """Whether NHWC and NCHW store the elements in the same order."""
        sizes = self.shape[1:]
        return None not in sizes and (sizes[-1] == 1 or set(sizes[:-1]) == {1})

    def get_value(self, emit: Emitter, nchw: bool = False) -> Value:
        """Return the value in the requested layout, emitting the conversion on first use."""
        if nchw not in self.values:
            native, shape = self.native_value, self.shape
            perm = (get_nchw_perm if nchw else get_nhwc_perm)(len(shape))
            if self.has_same_element_order and not native.is_graph_input() and 0 not in shape:
                sizes = [shape[axis if nchw else index] or 0 for index, axis in enumerate(perm)]
                self.values[nchw] = emit("Reshape", native, [0, *sizes[1:]], auxiliary=True)
            else:
                self.values[nchw] = emit.transpose(native, perm, auxiliary=True)
        return self.values[nchw]

    def get_row_major_value(self, emit: Emitter) -> Value:
        """Return a value with the elements in NHWC order. Its shape may be the NCHW one."""
        if self.is_nchw and self.has_same_element_order:
            return self.native_value
        return self.get_value(emit)

    def create_alias(self, info: TensorInfo) -> Tensor:
        """Return the same values declared as `info`. Later layout conversions are not shared."""
        return replace(self, info=info, values=dict(self.values))


def get_quantization(info: TensorInfo) -> Quantization | None:
    """Return `info.quant` for types up to 16 bits. Old converters wrote scales on indices too."""
    return info.quant if info.dtype is not None and info.dtype.itemsize <= 2 else None


def emit_dequantize(emit: Emitter, value: Value, quant: Quantization) -> Value:
    """Add an auxiliary DequantizeLinear node and return its float32 output."""
    result = _emit_qdq_node(
        emit, "DequantizeLinear", value, quant, get_dtype(value), auxiliary=True
    )
    return set_type(result, np.dtype(np.float32), get_shape(value))


def emit_quantize(emit: Emitter, value: Value, info: TensorInfo, auxiliary: bool = True) -> Value:
    """Add a QuantizeLinear node with the type and quantization of `info`, and return its output."""
    assert info.quant is not None and info.dtype is not None
    result = _emit_qdq_node(emit, "QuantizeLinear", value, info.quant, info.dtype, auxiliary)
    return set_type(result, info.dtype, get_shape(value))


def _emit_qdq_node(
    emit: Emitter, op_type: str, value: Value, quant: Quantization, dtype: np.dtype, auxiliary: bool
) -> Value:
    scales, zero_points = _validate_quantization(quant, dtype)
    emit.state.memory_budget.consume(scales.nbytes + zero_points.nbytes)
    if quant.axis is None:
        scales, zero_points = scales.reshape(()), zero_points.reshape(())
    inputs = (value, scales, zero_points)
    return emit.add_untyped(op_type, inputs, {"axis": quant.axis}, auxiliary=auxiliary)[0]


def _validate_quantization(quant: Quantization, dtype: np.dtype) -> tuple[Array, Array]:
    """Check `quant` for the integer `dtype`, and return its scales and zero points for ONNX."""
    bounds, zero_points = get_integer_range(dtype), quant.zero_points
    if bounds is None or zero_points.min() < bounds[0] or zero_points.max() > bounds[1]:
        raise ValueError(f"a zero point is outside the range of {dtype}")
    if not (np.isfinite(quant.scales) & (quant.scales >= 0)).all():
        raise ValueError("a quantization scale is negative or not finite")
    # An all-zero channel may have the scale 0, which ONNX does not allow.
    return np.maximum(quant.scales, _MIN_SCALE).astype(np.float32), zero_points.astype(dtype)


def create_quant_params(info: TensorInfo) -> QuantParams | None:
    """Return the public description of a tensor's quantization, or None if it has none."""
    if info.quant is None or info.dtype is None or info.dtype.itemsize > 4:
        return None
    scales, zero_points = _validate_quantization(info.quant, info.dtype)
    low, high = get_integer_range(info.dtype) or (0, 0)
    return QuantParams.model_validate(
        {
            "scales": scales.tolist(),
            "zero_points": zero_points.astype(np.int64).tolist(),
            "axis": info.quant.axis,
            "bits": (high - low).bit_length(),
            "signed": low < 0,
        }
    )
