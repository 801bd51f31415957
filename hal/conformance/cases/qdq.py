"""Builds QDQ groups: DequantizeLinear, an operator, an optional activation, QuantizeLinear."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from hal.conformance.case_builder import CaseBuilder, Shape
from hal.conformance.distributions import Normal, Uniform


@dataclass
class QuantizedValue:
    """An integer value in a case, with its scale and zero point."""

    value: ir.Value
    scale: float
    zero_point: int

    @property
    def rms(self) -> float:
        """The approximate root mean square of the real values, if the integers are uniform."""
        return self.scale * 80


def choose_parameters(case: CaseBuilder, rms: float) -> tuple[float, int]:
    """Return a scale and a zero point at which values with this `rms` rarely saturate."""
    midpoint = 0 if case.dtype == np.int8 else 128
    scale = rms / case.rng.uniform(35, 55)
    return scale, midpoint + case.choose(0, *case.draw_integers(-30, 30, 2))


def add_input(case: CaseBuilder, shape: Shape, rms: float = 1.0) -> QuantizedValue:
    """Add an input that is uniform over the range of `case.dtype`."""
    limits = np.iinfo(case.dtype)
    value = case.add_input(shape, Uniform(limits.min, limits.max + 1))
    return QuantizedValue(value, *choose_parameters(case, rms))


def add_dequantize(case: CaseBuilder, x: QuantizedValue) -> ir.Value:
    """Add a DequantizeLinear of `x`, and return its output."""
    return case.add("DequantizeLinear", x.value, np.float32(x.scale), case.dtype.type(x.zero_point))


def add_quantize(
    case: CaseBuilder, real: ir.Value, scale: float, zero_point: int
) -> QuantizedValue:
    """Add a QuantizeLinear of `real` to `case.dtype`."""
    value = case.add("QuantizeLinear", real, np.float32(scale), case.dtype.type(zero_point))
    return QuantizedValue(value, scale, zero_point)


def add_linear_layer(
    case: CaseBuilder,
    op_type: str,
    x: QuantizedValue,
    shape: tuple[int, ...],
    *,
    axis: int = 0,
    per_channel: bool = True,
    activation: str | None = None,
    **attributes: Any,
) -> QuantizedValue:
    """Add a Conv, Gemm or MatMul whose weights have `shape`, with output channels along `axis`.

    Weights are symmetric int8, or for a uint8 layer with one scale, asymmetric uint8.
    """
    channel_count = shape[axis]
    fan_in = math.prod(shape) // channel_count
    scales = case.rng.uniform(0.5, 1.5, channel_count if per_channel else ()) / (73 * fan_in**0.5)
    scales = np.asarray(scales, np.float32)
    if case.dtype == np.uint8 and not per_channel:
        zero_points = np.full(scales.shape, case.draw_integers(110, 145, 1)[0], "uint8")
        weights = case.add_weight(shape, Uniform(0, 256), np.uint8)
    else:
        zero_points = np.zeros(scales.shape, "int8")
        weights = case.add_weight(shape, Uniform(-127, 128), np.int8)
    weight_axis, bias_axis = (axis, 0) if per_channel else (None, None)
    inputs = [case.add("DequantizeLinear", weights, scales, zero_points, axis=weight_axis)]
    if op_type != "MatMul" and case.choose(True, True, True, False):
        bias = case.add_weight((channel_count,), Normal(2000 * fan_in**0.5), np.int32)
        parameters = scales * np.float32(x.scale), np.zeros(scales.shape, np.int32)
        inputs.append(case.add("DequantizeLinear", bias, *parameters, axis=bias_axis))
    real = case.add(op_type, add_dequantize(case, x), *inputs, **attributes)
    real = add_activation(case, real, activation, x.rms)
    return add_quantize(case, real, *choose_parameters(case, x.rms))


def add_activation(
    case: CaseBuilder, real: ir.Value, activation: str | None, max_value: float
) -> ir.Value:
    """Add a Relu, a Clip from 0 to `max_value`, or no node if `activation` is None."""
    if activation == "Clip":
        return case.add("Clip", real, np.float32(0), np.float32(max_value))
    return case.add(activation, real) if activation else real
