"""WebNN's data types and shape limits, and the conversion of a caller's data to them."""

import math
from collections.abc import Iterable
from numbers import Integral, Real
from typing import Any, Literal, TypeGuard, cast, get_args

import numpy as np

from hal.arrays import convert_input
from hal.descriptors import Array, TensorDesc
from hal.webnn.arguments import LONG_MAX, Shape, check_enum, parse_finite_number, parse_integers
from hal.webnn.errors import DataError, ValidationError

MLOperandDataType = Literal[
    "float32", "float16", "int32", "uint32", "int64", "uint64", "int8", "uint8"
]
DataTypes = tuple[MLOperandDataType, ...]

ALL_TYPES: DataTypes = get_args(MLOperandDataType)
FLOAT_TYPES: DataTypes = ("float32", "float16")
SIGNED_TYPES: DataTypes = (*FLOAT_TYPES, "int32", "int64", "int8")
BYTE_TYPES: DataTypes = ("int8", "uint8")

_TYPE_NAMES = {np.dtype(name): name for name in ALL_TYPES}

MAX_RANK = 8
MAX_TENSOR_BYTES = 8 * LONG_MAX
"""The size of a tensor with the maximum element count and the widest data type."""


def parse_data_type(value: Any, name: str = "data_type") -> MLOperandDataType:
    """Return the name of a WebNN data type. `value` is that name or the matching numpy type."""
    if isinstance(value, np.dtype) or (isinstance(value, type) and issubclass(value, np.generic)):
        value = _TYPE_NAMES.get(np.dtype(value)) or np.dtype(value).name
    check_enum(name, value, MLOperandDataType)
    return cast(MLOperandDataType, value)


def validate_shape(shape: Iterable[int], name: str = "the shape") -> Shape:
    """Return `shape` as a tuple, or raise if it exceeds the limits for operands and tensors."""
    sizes = tuple(shape)
    if not all(1 <= size <= LONG_MAX for size in sizes):
        raise ValidationError(f"{name} is {list(sizes)}, but each size must be 1 to {LONG_MAX}")
    if len(sizes) > MAX_RANK:
        raise ValidationError(f"{name} has rank {len(sizes)}, and the limit is {MAX_RANK}")
    if (element_count := math.prod(sizes)) > LONG_MAX:
        raise ValidationError(
            f"{name} {list(sizes)} has {element_count:,} elements, and the limit is {LONG_MAX:,}"
        )
    return sizes


def create_descriptor(name: str, shape: object, data_type: object) -> TensorDesc:
    """Validate a caller's `shape` and `data_type`, and return their descriptor."""
    dtype = parse_data_type(data_type)
    return TensorDesc(
        name=name, dtype=np.dtype(dtype), shape=validate_shape(parse_integers("shape", shape))
    )


def cast_number(name: str, value: object, data_type: str) -> Array:
    """Cast as the specification does: round to nearest, ties to even, and saturate integers."""
    if not isinstance(value, Real):
        raise ValidationError(f"{name} must be a number, not {value!r}")
    number = int(value) if isinstance(value, Integral) else float(value)
    if data_type in FLOAT_TYPES:
        with np.errstate(over="ignore"):
            if abs(number) >= 2**128:  # a Python integer can overflow even float64
                number = math.inf if number > 0 else -math.inf
            return np.array(number, data_type)
    bounds = np.iinfo(data_type)
    integer = 0 if number != number else round(min(max(number, bounds.min), bounds.max))
    return np.array(integer, data_type)


def parse_coefficient(name: str, value: object, data_type: str) -> float:
    """Return a finite option, such as alpha or epsilon, rounded to `data_type`."""
    return float(cast_number(name, parse_finite_number(name, value), data_type))


def convert_input_data(data: Any, desc: TensorDesc) -> Array:
    """Return `data`, which may be flat or raw bytes, as an array of `desc`. It may be a view."""
    matches = type(data) is np.ndarray and data.dtype is desc.dtype and data.shape == desc.shape
    if matches and data.flags.c_contiguous:
        return cast(Array, data)
    shape = desc.static_shape or ()
    if _is_raw_bytes(data) or _is_byte_array(data, desc):
        raw = memoryview(data)
        if raw.nbytes != desc.byte_size:
            raise DataError(f"{desc} requires {desc.byte_size} bytes, not {raw.nbytes}")
        data = np.frombuffer(raw if raw.c_contiguous else raw.tobytes(), desc.dtype)
    if isinstance(data, list | tuple) or getattr(data, "shape", None) != shape:
        data = convert_input(data, desc.model_copy(update={"shape": None}))
        data = data.reshape(shape) if data.shape == (math.prod(shape),) else data
    array: Array = convert_input(data, desc)
    return array


def convert_output_buffer(data: Any, desc: TensorDesc) -> Array:
    """Return a writable view of `data`, which may be flat or raw bytes, for a tensor of `desc`."""
    if _is_raw_bytes(data) or _is_byte_array(data, desc):
        raw = memoryview(data)
        if raw.nbytes == desc.byte_size and raw.c_contiguous:
            data = np.frombuffer(raw, desc.dtype)
    is_valid = isinstance(data, np.ndarray) and data.flags.writeable and data.dtype == desc.dtype
    if not (is_valid and (data.shape == desc.shape or data.shape == (desc.element_count,))):
        raise DataError(f"output_data must be a writable array of {desc}, or a buffer of that size")
    return cast(Array, data)


def copy_constant_data(data: Any, shape: object, data_type: object) -> Array:
    """Return a copy of `data` as an array. A `shape` or `data_type` of None is inferred."""
    is_supported_array = type(data) is np.ndarray and data.dtype in _TYPE_NAMES
    if is_supported_array and shape is None and data_type is None:  # fast path: no conversion
        validate_shape(data.shape)
        return np.array(data, order="C")
    if _is_raw_bytes(data) and (data_type is None or shape is None):
        raise ValidationError("raw bytes need a data_type and a shape")
    if isinstance(data, int | float) and data_type is not None:
        data = cast_number("the value", data, parse_data_type(data_type))
    if data_type is None or shape is None:
        array = convert_input(data, TensorDesc(name="the data", dtype=None, shape=None))
        shape = array.shape if shape is None else shape
        data_type = _infer_data_type(data, array.dtype) if data_type is None else data_type
    return np.array(convert_input_data(data, create_descriptor("the data", shape, data_type)))


def _is_raw_bytes(data: object) -> TypeGuard[bytes]:
    return isinstance(data, bytes | bytearray) or (
        isinstance(data, memoryview) and data.format == "B"
    )


def _is_byte_array(data: object, desc: TensorDesc) -> bool:
    """Return whether `data` is a flat uint8 array with the raw bytes of a wider-typed `desc`."""
    is_flat_uint8 = isinstance(data, np.ndarray) and data.dtype == np.uint8 and data.ndim == 1
    return is_flat_uint8 and np.size(cast(Array, data)) == desc.byte_size != desc.element_count


def _infer_data_type(data: object, dtype: np.dtype[Any]) -> str:
    if type(data) in (int, float, list, tuple) and dtype.name in ("float64", "int64"):
        return dtype.name.replace("64", "32")  # Python's numbers have no fixed width
    if dtype.name not in ALL_TYPES:
        raise ValidationError(
            f"WebNN has no {dtype.name} type: pass data_type, such as 'float32', to convert it"
        )
    return dtype.name
