"""Describes a tensor: its type, shape and quantization."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

import numpy as np
from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeInt,
    PlainSerializer,
    PlainValidator,
    PositiveInt,
    model_validator,
)

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

Array = np.ndarray[tuple[Any, ...], np.dtype[Any]]
Dim = int | str | None
"""A size, the name of a dynamic dimension, or None for an unnamed dynamic one."""


class FrozenModel(BaseModel):
    """An immutable pydantic model that refuses unknown fields."""

    model_config = ConfigDict(frozen=True, extra="forbid")


def to_dtype(value: Any) -> np.dtype[Any]:
    """Return the numpy type for a type or its name. Strings use the type `object`."""
    try:
        dtype = np.dtype(object if isinstance(value, str) and value == "string" else value)
    except TypeError:
        import ml_dtypes  # slow to import, and only types such as bfloat16 and int4 need it

        if not isinstance(getattr(ml_dtypes, str(value), None), type):
            raise ValueError(f"unknown data type {value!r}") from None
        dtype = np.dtype(getattr(ml_dtypes, value))
    return np.dtype(object) if dtype.kind in "SUT" else dtype


def get_dtype_name(dtype: np.dtype[Any] | None) -> str:
    """Return a type's name for messages and reports."""
    return "unknown" if dtype is None else "string" if dtype.kind == "O" else dtype.name


def is_float(dtype: np.dtype[Any]) -> bool:
    """Return whether `dtype` is a floating-point type, those of ml_dtypes included."""
    return "float" in dtype.name


def get_integer_range(dtype: np.dtype[Any]) -> tuple[int, int] | None:
    """Return the minimum and maximum of an integer type (int4 too), or None for other types."""
    sign, separator, bits = dtype.name.partition("int")
    if not separator or sign not in ("", "u"):
        return None
    return _compute_integer_bounds(int(bits), signed=not sign)


def _compute_integer_bounds(bits: int, signed: bool) -> tuple[int, int]:
    return (-(1 << bits - 1), (1 << bits - 1) - 1) if signed else (0, (1 << bits) - 1)


DType = Annotated[np.dtype[Any], PlainValidator(to_dtype), PlainSerializer(get_dtype_name)]


class QuantParams(FrozenModel):
    """The mapping from integers to real numbers: `real = (integer - zero_point) * scale`.

    One scale covers the tensor. With `axis` there is one for each index of that axis. With
    `block_size` too there is one for each block along that axis, listed in row-major order.
    """

    scales: tuple[Annotated[float, Field(gt=0, allow_inf_nan=False)], ...] = Field(min_length=1)
    zero_points: tuple[int, ...] = (0,)
    axis: int | None = None
    bits: Literal[2, 4, 8, 16, 32] = 8
    signed: bool = True
    block_size: PositiveInt | None = None

    @model_validator(mode="after")
    def _validate_fields(self) -> Self:
        if len(self.zero_points) not in (1, len(self.scales)):
            raise ValueError(f"{len(self.scales)} scales but {len(self.zero_points)} zero points")
        if self.axis is None and (len(self.scales) > 1 or self.block_size):
            raise ValueError("several scales, or a block size, need an axis")
        if "signed" not in self.model_fields_set and max(self.zero_points) > self.bounds[1]:
            object.__setattr__(self, "signed", False)
        low, high = self.bounds
        if min(self.zero_points) < low or max(self.zero_points) > high:
            raise ValueError(f"a zero point is outside {low}..{high}")
        return self

    @property
    def dtype(self) -> np.dtype[Any]:
        """The integers' type."""
        return to_dtype(f"{'' if self.signed else 'u'}int{self.bits}")

    @property
    def bounds(self) -> tuple[int, int]:
        """The minimum and maximum integer."""
        return _compute_integer_bounds(self.bits, self.signed)

    def quantize(self, real: ArrayLike) -> Array:
        """Round to the nearest integer (ties to even) and saturate, as QuantizeLinear does."""
        values = np.asarray(real, np.float32)
        if np.isnan(values).any():
            raise ValueError("NaN has no quantized value")
        scales, zero_points = self._broadcast_parameters(values.shape)
        steps = np.rint(values / scales).astype(np.float64) + zero_points
        return np.asarray(np.clip(steps, *self.bounds).astype(np.int64).astype(self.dtype))

    def dequantize(self, integers: ArrayLike) -> Array:
        """Return the float32 values that `integers` represent."""
        values = np.asarray(integers).astype(np.int64)
        scales, zero_points = self._broadcast_parameters(values.shape)
        return np.asarray((values - zero_points).astype(np.float32) * scales)

    def _broadcast_parameters(self, shape: tuple[int, ...]) -> tuple[Array, Array]:
        """Return the scales and zero points, shaped to broadcast against a tensor of `shape`."""
        scales = np.array(self.scales, np.float32)
        zero_points = np.broadcast_to(np.array(self.zero_points, np.int64), scales.shape)
        if self.axis is None or scales.size == 1:
            return scales[0], zero_points[0]
        layout = list(shape) if self.block_size else [1] * len(shape)
        layout[self.axis] = -1
        block = np.arange(shape[self.axis]) // (self.block_size or 1)
        return (
            scales.reshape(layout).take(block, self.axis),
            zero_points.reshape(layout).take(block, self.axis),
        )


class TensorDesc(FrozenModel):
    """A model's input or output, or any other value in its graph.

    `dtype` is None where the type is unknown and `shape` where the rank is. `ranges` holds the
    minimum and maximum size of named dimensions. A `sequence` is a list of tensors of this type,
    and an `optional` value may be None.
    """

    name: str = ""
    dtype: DType | None
    shape: tuple[NonNegativeInt | str | None, ...] | None
    ranges: dict[str, tuple[NonNegativeInt, NonNegativeInt]] = {}
    layout: str | None = None
    quant: QuantParams | None = None
    sequence: bool = False
    optional: bool = False

    @model_validator(mode="after")
    def _validate_fields(self) -> Self:
        for dim, (low, high) in self.ranges.items():
            if dim not in (self.shape or ()):
                raise ValueError(f"there is a range for {dim!r}, which is not in the shape")
            if low > high:
                raise ValueError(f"the range of {dim!r} is empty: {low}..{high}")
        if self.layout and self.shape is not None and len(self.layout) != len(self.shape):
            raise ValueError(f"layout {self.layout} does not fit rank {len(self.shape)}")
        if self.quant:
            self._validate_quantization(self.quant)
        return self

    def _validate_quantization(self, quant: QuantParams) -> None:
        bounds = None if self.dtype is None else get_integer_range(self.dtype)
        if bounds is None:
            raise ValueError(f"only integers are quantized, not {get_dtype_name(self.dtype)}")
        if bounds != quant.bounds:  # the tensor's type determines the unset parameters
            implied = {"signed": bounds[0] < 0, "bits": (bounds[1] - bounds[0]).bit_length()}
            quant = QuantParams.model_validate(implied | quant.model_dump(exclude_unset=True))
            if quant.bounds[0] < bounds[0] or quant.bounds[1] > bounds[1]:
                raise ValueError(f"{quant.dtype} values do not fit in {self.dtype}")
            object.__setattr__(self, "quant", quant)
        if quant.axis is None or self.shape is None or len(quant.scales) == 1:
            return
        if not -len(self.shape) <= quant.axis < len(self.shape):
            raise ValueError(f"quantization axis {quant.axis} is outside rank {len(self.shape)}")
        size = self.shape[quant.axis]
        if not quant.block_size and isinstance(size, int) and size != len(quant.scales):
            raise ValueError(f"{len(quant.scales)} scales for an axis of size {size}")

    def __hash__(self) -> int:
        return hash((self.name, self.dtype, self.shape))

    def __str__(self) -> str:
        text = get_dtype_name(self.dtype)
        if self.shape is not None:
            text += f"[{', '.join(map(self._format_dimension, self.shape))}]"
        text = f"sequence of {text}" if self.sequence else text
        return f"optional {text}" if self.optional else text

    def _format_dimension(self, dim: Dim) -> str:
        if isinstance(dim, str) and dim in self.ranges:
            return "{}={}..{}".format(dim, *self.ranges[dim])
        return "?" if dim is None else str(dim)

    @property
    def static_shape(self) -> tuple[int, ...] | None:
        """The shape if this is a plain tensor and every size is known, else None."""
        if self.shape is None or self.sequence or self.optional:
            return None
        sizes = tuple(dim for dim in self.shape if isinstance(dim, int))
        return sizes if len(sizes) == len(self.shape) else None

    @property
    def element_count(self) -> int | None:
        """The number of elements, or None if it is known only at run time."""
        shape = self.static_shape
        return None if shape is None else math.prod(shape)

    @property
    def byte_size(self) -> int | None:
        """The size of a numpy array that holds it, or None if it is known only at run time."""
        count = self.element_count
        if count is None or self.dtype is None or self.dtype.kind == "O":
            return None
        return count * self.dtype.itemsize
