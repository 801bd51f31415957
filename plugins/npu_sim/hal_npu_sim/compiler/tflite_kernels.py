"""Lookup tables and coordinates that make the NPU round exactly as TFLite's kernels do.

The kernels are TFLite Micro's, or LiteRT's reference kernels where it has none, as for uint8.
Fixed-point numbers are int64 arrays, and "Qn" has n integer bits out of 31.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from hal.plugin import Array, Op
from hal_npu_sim.compiler.lowering import (
    Quantization,
    create_scale,
    get_quantization,
    is_from_tflite,
    round_half_away,
)
from hal_npu_sim.fixed_point import (
    Scale,
    compute_double_reciprocal,
    multiply_q31,
    rescale,
    round_shift,
)

_Q0_ONE = 2**31 - 1


def compute_lookup_values(
    op: Op, centered: Array, input_quant: Quantization, output_quant: Quantization, exact: Array
) -> Any:
    """Return the quantized outputs, minus their zero point, for the `centered` inputs.

    `centered` holds the inputs minus their zero point, and `exact` the real results in float32.
    """
    output_scale, source = np.float32(output_quant.scale), (op.source or "").removeprefix("tflite.")
    if not is_from_tflite(op):
        return np.rint(exact / output_scale)
    if source == "SQRT":
        return np.trunc(exact / output_scale)
    results = (
        _KERNELS[source](op, centered, input_quant, output_quant) if source in _KERNELS else None
    )
    return round_half_away(exact * (1 / output_scale)) if results is None else results


def compute_softmax_table(input_scale: float) -> Array:
    """Return the table of `isa.Softmax`. Differences beyond the range of Q5 map to zero."""
    factor = Scale.from_float(min(input_scale * 2**26, _Q0_ONE))
    distances = np.arange(256)
    is_in_range = distances <= math.floor(31 * 2.0 ** (26 - factor.exponent))
    return np.where(is_in_range, _compute_exp(_apply_scale(-distances * is_in_range, factor), 5), 0)


def compute_resize_coordinates(
    input_size: int, output_size: int, mode: str, is_linear: bool, dtype: np.dtype[Any]
) -> Array:
    """Return the input coordinate of each output index, with TFLite's rounding."""
    x, is_half_pixel = np.arange(output_size), mode not in ("asymmetric", "align_corners")
    aligns_corners = mode == "align_corners" and output_size > 1
    input_size, output_size = input_size - aligns_corners, output_size - aligns_corners
    if is_linear and dtype == np.int8:  # with 10 fraction bits
        step = (1024 * input_size + output_size // 2) // output_size
        return (x * step + (step // 2 - 512) * is_half_pixel) / 1024
    ratio = np.float32(input_size) / np.float32(output_size)
    coordinates = (x + 0.5 * is_half_pixel).astype(np.float32) * ratio
    if is_linear:
        return (coordinates - np.float32(0.5 * is_half_pixel)).astype(np.float64)
    return round_half_away(coordinates) if mode == "align_corners" else np.floor(coordinates)


def _apply_scale(x: Array, factor: Scale) -> Any:
    return rescale(x, *factor)


def _compute_exp(x: Array, integer_bits: int) -> Any:
    """Return exp(x) in Q0 for x <= 0: a series for x modulo 1/4, times a factor per higher bit."""
    quarter = 1 << (29 - integer_bits)
    remainder = (x & (quarter - 1)) - quarter
    t = (remainder << integer_bits) + (1 << 28)  # the offset from -1/8
    t2 = multiply_q31(t, t)
    higher_terms = multiply_q31(
        round_shift(multiply_q31(t2, t2), 2) + multiply_q31(t2, t), _to_q0(1 / 3)
    )
    center = _to_q0(math.exp(-1 / 8))
    result = center + multiply_q31(center, t + round_shift(higher_terms + t2, 1))
    for bit in range(min(integer_bits, 5) + 2):
        factor = _to_q0(math.exp(-(2.0 ** (bit - 2))))
        result = np.where((remainder - x) & (quarter << bit), multiply_q31(result, factor), result)
    return np.where(x == 0, _Q0_ONE, result)


def _to_q0(real: float) -> int:
    return round(real * 2**31)


def _requantize(op: Op, x: Array, input_quant: Quantization, output_quant: Quantization) -> Any:
    return _apply_scale(x, create_scale(input_quant.scale / output_quant.scale))


def _compute_abs(op: Op, x: Array, input_quant: Quantization, output_quant: Quantization) -> Any:
    ratio = np.float32(input_quant.scale) / np.float32(output_quant.scale)
    return _apply_scale(np.abs(x), create_scale(float(ratio)))


def _compute_div(op: Op, x: Array, input_quant: Quantization, output_quant: Quantization) -> Any:
    """Divide with one constant operand: the normalized dividend times the divisor's reciprocal."""
    is_dividend_constant = op.inputs[0].is_constant
    operand = op.inputs[not is_dividend_constant]
    if operand.constant is None or operand.quant is None:
        return None
    operand_quant = get_quantization(operand)
    constant_values = np.full_like(x, int(operand.constant.item()) - operand_quant.zero_point)
    dividend, divisor = (constant_values, x) if is_dividend_constant else (x, constant_values)
    scales = np.array([operand_quant.scale, input_quant.scale], np.float32)
    scales = scales if is_dividend_constant else scales[::-1]
    factor = create_scale(float(scales[0] / (scales[1] * np.float32(output_quant.scale))))
    dividend, magnitude = np.where(divisor < 0, -dividend, dividend), np.maximum(np.abs(divisor), 1)
    dividend_bits = np.frexp(dividend + (dividend < 0))[1]
    divisor_bits = np.frexp(magnitude)[1].astype(np.int64)
    inverse = np.minimum(
        2 * compute_double_reciprocal((magnitude << (32 - divisor_bits)) - (1 << 31)), _Q0_ONE
    )
    quotient = multiply_q31(
        multiply_q31(dividend << (31 - dividend_bits), inverse), factor.multiplier
    )
    results = round_shift(
        quotient, np.clip(30 + divisor_bits - dividend_bits - factor.exponent, 0, 62)
    )
    return np.where(divisor == 0, dividend * 256, results)


def _compute_leaky_relu(
    op: Op, x: Array, input_quant: Quantization, output_quant: Quantization
) -> Any:
    negative_results = _apply_scale(
        x, create_scale(input_quant.scale * op.attrs["alpha"] / output_quant.scale)
    )
    return np.where(x >= 0, _requantize(op, x, input_quant, output_quant), negative_results)


def _compute_concatenation(
    op: Op, x: Array, input_quant: Quantization, output_quant: Quantization
) -> Any:
    factor = np.float32(input_quant.scale) * (1 / np.float32(output_quant.scale))
    return round_half_away(
        (x + input_quant.zero_point).astype(np.float32) * factor - input_quant.zero_point * factor
    )


def _to_q4_magnitudes(x: Array, input_quant: Quantization) -> tuple[Any, Array]:
    """Return the inputs' magnitudes in Q4, and a mask of those within its range."""
    factor = Scale.from_float(input_quant.scale * 2**27)
    is_in_range = np.abs(x) < math.floor(15 * 2.0 ** (27 - factor.exponent))
    return np.abs(_apply_scale(x * is_in_range, factor)), is_in_range


def _compute_logistic(
    op: Op, x: Array, input_quant: Quantization, output_quant: Quantization
) -> Any:
    if output_quant != (1 / 256, -128, np.dtype("int8")):
        return None
    magnitude, is_in_range = _to_q4_magnitudes(x, input_quant)
    positive_results = np.where(
        is_in_range,
        np.minimum(2 * compute_double_reciprocal(_compute_exp(-magnitude, 4)), _Q0_ONE),
        _Q0_ONE,
    )
    return round_shift(
        np.where(x == 0, 1 << 30, np.where(x > 0, positive_results, _Q0_ONE - positive_results)), 23
    )


def _compute_tanh(op: Op, x: Array, input_quant: Quantization, output_quant: Quantization) -> Any:
    if output_quant != (1 / 128, 0, np.dtype("int8")):
        return None
    magnitude, is_in_range = _to_q4_magnitudes(x, input_quant)
    positive_results = 4 * (
        compute_double_reciprocal(_compute_exp(-magnitude, 5)) - (1 << 29)
    )  # reading Q4 as Q5 doubles it
    return np.sign(x) * round_shift(
        np.where(is_in_range, np.minimum(positive_results, _Q0_ONE), _Q0_ONE), 24
    )


def _compute_hard_swish(
    op: Op, x: Array, input_quant: Quantization, output_quant: Quantization
) -> Any:
    """Compute in 16 bits: the input at the output's scale, times a gate in [0, 1]."""

    def create_q15_scale(real: Any) -> tuple[int, int]:
        multiplier, exponent = create_scale(float(real))
        return min((multiplier + (1 << 15)) >> 16, 32767), exponent

    def multiply_q15(a: Any, b: int) -> Any:
        return (a * b + (1 << 14)) >> 15

    def shift_left_saturating(a: Any, bits: int) -> Any:
        return np.clip(a << bits, -32768, 32767)

    fine_scale = np.float32(input_quant.scale) / 128
    output_multiplier, exponent = create_q15_scale(fine_scale / np.float32(output_quant.scale))
    gate_multiplier, bits = create_q15_scale(fine_scale / np.float32(3 / 32768))
    if exponent > 0:  # TFLite rejects such scales
        return None
    gate = multiply_q15(shift_left_saturating(x << 7, max(bits - 1, 0)), gate_multiplier)
    gate = shift_left_saturating(gate, 1) if bits > 0 else round_shift(gate, -bits)
    product = ((gate + (1 << 15)) >> 1) * multiply_q15(x << 7, output_multiplier)
    return round_shift(np.sign(product) * (np.abs(product) >> 15), -exponent)


_KERNELS: dict[str, Callable[[Op, Array, Quantization, Quantization], Any]] = {
    "ABS": _compute_abs,
    "CONCATENATION": _compute_concatenation,
    "DIV": _compute_div,
    "HARD_SWISH": _compute_hard_swish,
    "LEAKY_RELU": _compute_leaky_relu,
    "LOGISTIC": _compute_logistic,
    "QUANTIZE": _requantize,
    "RELU": _requantize,
    "RELU6": _requantize,
    "RELU_0_TO_1": _requantize,
    "RELU_N1_TO_1": _requantize,
    "TANH": _compute_tanh,
}
"""The fixed-point kernels. Each returns None where TFLite rounds the exact value instead."""
