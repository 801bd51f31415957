"""Converts a caller's value to the array that a descriptor specifies, or raises on data loss."""

from itertools import islice
from typing import Any

import numpy as np

from hal.descriptors import Array, TensorDesc, get_dtype_name, get_integer_range, is_float
from hal.errors import InputError


def convert_input(value: Any, desc: TensorDesc) -> Any:
    """Convert `value` to a contiguous array that matches `desc`, or to a list for a sequence.

    The result may share memory with `value`. Raises `InputError` if it does not fit.
    """
    if value is None:
        if desc.optional:
            return None
        raise _create_mismatch_error(desc, "None")
    if desc.sequence:
        if not isinstance(value, list | tuple):
            raise _create_mismatch_error(desc, type(value).__name__, "Pass a list of arrays")
        return [_convert_array(item, desc) for item in value]
    array = _convert_array(value, desc)
    check_shape(array.shape, array.dtype, desc)
    return array


def check_shape(shape: tuple[int, ...], dtype: np.dtype[Any], desc: TensorDesc) -> None:
    """Raise `InputError` unless `shape` has the descriptor's rank, sizes and ranges."""
    if desc.shape is None:
        return
    problem = None
    if len(shape) != len(desc.shape):
        problem = f"Its rank must be {len(desc.shape)}, not {len(shape)}"
    else:
        for axis, (size, dim) in enumerate(zip(shape, desc.shape, strict=True)):
            if isinstance(dim, int) and size != dim:
                problem = f"Axis {axis} must have size {dim}, not {size}"
            elif isinstance(dim, str) and dim in desc.ranges:
                low, high = desc.ranges[dim]
                if not low <= size <= high:
                    problem = f"Axis {axis} must be in the range {low}..{high}, not {size}"
    if problem:
        raise _create_mismatch_error(desc, f"{get_dtype_name(dtype)}{list(shape)}", problem)


def _create_mismatch_error(desc: TensorDesc, actual: str, advice: str = "") -> InputError:
    return InputError(f"{desc.name!r} must be {desc}, but got {actual}. {advice}".rstrip(". "))


def _convert_array(value: Any, desc: TensorDesc) -> Array:
    try:
        is_dlpack_only = hasattr(value, "__dlpack__") and not hasattr(value, "__array__")
        array = np.from_dlpack(value) if is_dlpack_only else np.asarray(value)
    except (ValueError, TypeError, RuntimeError, BufferError) as error:
        raise _create_mismatch_error(
            desc, f"a {type(value).__name__} that is not an array", str(error)
        ) from error
    if hasattr(value, "mask") and np.ma.is_masked(value):
        raise _create_mismatch_error(
            desc, "a masked array", "Fill it first: the mask would be lost"
        )
    if desc.dtype is not None and desc.dtype.kind == "O":
        return _convert_strings(array, desc)
    if desc.dtype is not None and array.dtype != desc.dtype:
        array = _cast_losslessly(array, desc.dtype, desc)
    flags = array.flags
    return array if flags.c_contiguous and flags.aligned else np.array(array, order="C")


def _convert_strings(array: Array, desc: TensorDesc) -> Array:
    items = array.ravel().tolist()
    if not all(isinstance(item, str | bytes) for item in items):
        raise _create_mismatch_error(
            desc, f"{array.dtype.name}{list(array.shape)}", "It must hold text"
        )
    try:
        texts = [item.decode() if isinstance(item, bytes) else item for item in items]
    except UnicodeDecodeError as error:
        raise _create_mismatch_error(desc, "bytes that are not UTF-8") from error
    return np.array(texts, dtype=object).reshape(array.shape)


def _cast_losslessly(array: Array, dtype: np.dtype[Any], desc: TensorDesc) -> Array:
    def create_error(advice: str) -> InputError:
        kind = "text" if array.dtype.kind in "SUT" else array.dtype.name
        return _create_mismatch_error(desc, f"{kind}{list(array.shape)}", advice)

    if array.size == 0:
        return np.empty(array.shape, dtype)
    is_integral = array.dtype.kind == "b" or get_integer_range(array.dtype) is not None
    bounds = (0, 1) if dtype.kind == "b" else get_integer_range(dtype)
    if not (is_integral or is_float(array.dtype) or array.dtype.kind == dtype.kind == "c"):
        non_numbers = (item for item in array.ravel().tolist() if not isinstance(item, int | float))
        example = "".join(f", not {item!r:.40}" for item in islice(non_numbers, 1))
        raise create_error(f"It must hold real numbers of at most 64 bits{example}")
    if bounds is not None:
        if not is_integral and desc.quant:
            raise create_error("It is quantized: convert real values with desc.quant.quantize(x)")
        if not is_integral:
            raise create_error(
                f"Floats would be truncated: round them and convert with astype({dtype})"
            )
        low, high = int(array.min()), int(array.max())
        if low < bounds[0] or high > bounds[1]:
            raise create_error(f"Its values {low}..{high} do not fit in {bounds[0]}..{bounds[1]}")
        return array.astype(dtype, order="C")
    with np.errstate(all="ignore"):
        cast = array.astype(dtype, order="C")
        if is_integral and not np.can_cast(array.dtype, dtype):
            if not (np.isfinite(cast).all() and np.array_equal(cast.astype(array.dtype), array)):
                raise create_error(
                    f"{dtype} cannot hold these integers exactly; convert them yourself"
                )
        elif not (finite := np.isfinite(cast)).all() and (np.isfinite(array) & ~finite).any():
            raise create_error(f"Some values are too large for {dtype}")
    return cast
