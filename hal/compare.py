"""Compares an actual value with an expected one, within a tolerance."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from hal.descriptors import FrozenModel, get_dtype_name, is_float


class Tolerance(FrozenModel):
    """An element may differ by `absolute + relative * |expected| + of_largest * max |expected|`."""

    absolute: float = 0.0
    relative: float = 0.0
    of_largest: float = 0.0


class Difference(FrozenModel):
    """The comparison of one value with another."""

    ok: bool
    max_error: float = 0.0
    """The maximum absolute difference between finite elements."""
    relative_error: float = 0.0
    """`max_error` as a fraction of the largest finite expected element."""
    wrong: int = 0
    """The number of elements outside the tolerance."""
    count: int = 0
    new_nan: int = 0
    """The number of elements that are NaN where a number was expected."""
    new_inf: int = 0
    """The number of elements that are infinite where a finite number was expected."""
    lost_inf: int = 0
    """The number of elements that are finite where an infinity was expected."""
    problem: str | None = None
    """A mismatch of kind, type or shape."""

    def __str__(self) -> str:
        if self.problem:
            return self.problem
        text = f"max error {self.max_error:.3g} ({self.relative_error:.2g} of the largest value)"
        for count, label in (
            (self.new_nan, "new NaN"),
            (self.new_inf, "new infinities"),
            (self.lost_inf, "finite where infinity was expected"),
        ):
            text += f", {count} {label}" if count else ""
        return text if self.ok else f"{self.wrong} of {self.count} elements are wrong: {text}"


def compare_values(actual: Any, expected: Any, tolerance: Tolerance) -> Difference:
    """Compare arrays, maps, sequences of them, or None. Types and shapes must be equal.

    NaN matches only NaN, and an infinity only itself.
    """
    if expected is None or actual is None:
        return Difference(ok=True) if actual is expected else _describe_mismatch(actual, expected)
    if isinstance(expected, dict):
        if not isinstance(actual, dict) or actual.keys() != expected.keys():
            return _describe_mismatch(actual, expected)
        actual, expected = (np.array([d[key] for key in expected]) for d in (actual, expected))
    if isinstance(expected, list | tuple):
        if not isinstance(actual, list | tuple) or len(actual) != len(expected):
            return _describe_mismatch(actual, expected)
        items = [compare_values(*pair, tolerance) for pair in zip(actual, expected, strict=True)]
        return max(items, key=lambda d: (not d.ok, d.max_error), default=Difference(ok=True))
    if isinstance(actual, list | tuple):
        return _describe_mismatch(actual, expected)
    actual_array, expected_array = np.asarray(actual), np.asarray(expected)
    if (
        expected_array.dtype.kind in "OU"
        and actual_array.dtype.kind in "OU"
        and actual_array.shape == expected_array.shape
    ):
        wrong = int(np.count_nonzero(actual_array != expected_array))
        return Difference(ok=not wrong, wrong=wrong, count=expected_array.size)
    if (actual_array.dtype, actual_array.shape) != (expected_array.dtype, expected_array.shape):
        return _describe_mismatch(actual_array, expected_array)
    with np.errstate(all="ignore"):
        return _compare_numbers(actual_array.ravel(), expected_array.ravel(), tolerance)


def _compare_numbers(actual_array: Any, expected_array: Any, tolerance: Tolerance) -> Difference:
    wide_dtype = np.complex128 if expected_array.dtype.kind == "c" else np.float64
    actual, expected = actual_array.astype(wide_dtype), expected_array.astype(wide_dtype)
    error = np.abs(actual - expected)
    if (
        not is_float(expected_array.dtype) and expected_array.dtype.kind != "c"
    ):  # float64 rounds large integers
        error = np.maximum(error, actual_array != expected_array)
    finite = np.isfinite(actual) & np.isfinite(expected)
    largest = float(np.abs(expected[np.isfinite(expected)]).max(initial=0))
    allowed = (
        tolerance.absolute + tolerance.relative * np.abs(expected) + tolerance.of_largest * largest
    )
    is_correct = np.where(
        finite, error <= allowed, (actual == expected) | (np.isnan(actual) & np.isnan(expected))
    )
    max_error = float(error[finite].max(initial=0))
    return Difference(
        ok=bool(is_correct.all()),
        max_error=max_error,
        relative_error=max_error / largest if largest else math.inf if max_error else 0.0,
        wrong=int(np.count_nonzero(~is_correct)),
        count=expected_array.size,
        new_nan=int(np.count_nonzero(np.isnan(actual) & ~np.isnan(expected))),
        new_inf=int(np.count_nonzero(np.isinf(actual) & np.isfinite(expected))),
        lost_inf=int(np.count_nonzero(np.isfinite(actual) & np.isinf(expected))),
    )


def _describe_mismatch(actual: Any, expected: Any) -> Difference:
    return Difference(
        ok=False, problem=f"expected {_format_type(expected)}, got {_format_type(actual)}"
    )


def _format_type(value: Any) -> str:
    if isinstance(value, np.ndarray):
        return f"{get_dtype_name(value.dtype)}{list(value.shape)}"
    return f"a sequence of {len(value)}" if isinstance(value, list | tuple) else repr(value)


_RELATIVE_TOLERANCE_BY_SIZE = {8: 1e-9, 4: 1e-4, 2: 1e-2, 1: 0.25}
"""By a float's size in bytes: far above its rounding error, and below the next smaller type's."""


def get_tolerance(value: Any, *, allow_fp16: bool = False, quantized: bool = False) -> Tolerance:
    """Return how far two correct backends may differ on `value`. Only quantized integers may."""
    while isinstance(value, list | tuple) and value:
        value = value[0]
    # A map's float32 values arrive as Python's floats.
    dtype = np.dtype(np.float32) if isinstance(value, dict) else np.asarray(value).dtype
    if not (is_float(dtype) or dtype.kind == "c"):
        return Tolerance(absolute=quantized)
    size = dtype.itemsize // (2 if dtype.kind == "c" else 1)
    relative_tolerance = _RELATIVE_TOLERANCE_BY_SIZE[2 if allow_fp16 and size == 4 else size] * (
        4 if "bfloat" in dtype.name else 1
    )
    return Tolerance(of_largest=relative_tolerance, absolute=1e-30)
