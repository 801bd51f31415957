"""The NPU's fixed-point arithmetic, which rounds as gemmlowp and TFLite Micro do.

The functions use only integer operators, so the same code serves Python numbers, int64 arrays
(the compiler's tables) and the lanes of the compiled kernels.
"""

import math
from typing import Any, NamedTuple


class Scale(NamedTuple):
    """The real factor `multiplier * 2**(exponent - 31)`."""

    multiplier: int
    exponent: int

    @classmethod
    def from_float(cls, real: float) -> "Scale":
        """Return the nearest `Scale` with a 31-bit multiplier, or zero below 2**-32."""
        fraction, exponent = math.frexp(real)
        multiplier = math.floor(fraction * 2**31 + 0.5)
        if multiplier == 2**31:
            multiplier, exponent = 2**30, exponent + 1
        return cls(multiplier, exponent) if exponent >= -31 else cls(0, 0)


def round_shift(x: Any, bits: Any) -> Any:
    """Return `x / 2**bits` rounded to the nearest integer, with ties away from zero."""
    return (x + x + (1 << bits) + (x >> 63)) >> (bits + 1)


def multiply_q31(a: Any, b: Any) -> Any:
    """Return `a * b / 2**31` rounded to the nearest integer, with ties upward."""
    return (a * b + (1 << 30)) >> 31


def rescale(x: Any, multiplier: Any, exponent: Any) -> Any:
    """Multiply `x` by a `Scale`, rounding twice: in the multiplication and in the right shift."""
    right_shift = (0 - exponent) & (exponent >> 63)
    product_shift = 31 - exponent - right_shift
    return round_shift((x * multiplier + (1 << (product_shift - 1))) >> product_shift, right_shift)


def compute_double_reciprocal(x: Any) -> Any:
    """Return `2 / (1 + x)` in Q2.29 for 0 <= x <= 1 in Q0.31, by three Newton iterations."""
    half = (x + (1 << 31)) >> 1
    estimate = 1515870810 + multiply_q31(half, -1010580540)  # 48/17 - 32/17 * half
    for _ in range(3):
        estimate = estimate + 4 * multiply_q31(estimate, (1 << 29) - multiply_q31(half, estimate))
    return estimate
