"""Activation functions."""

import math

import numpy as np

from hal.graph.value_info import is_standard_op
from hal.webnn.arguments import broadcast_shapes, parse_axis
from hal.webnn.datatypes import ALL_TYPES, FLOAT_TYPES, SIGNED_TYPES, cast_number, parse_coefficient
from hal.webnn.errors import ValidationError
from hal.webnn.operand import MLOperand
from hal.webnn.operators.base import BuilderBase, define_operator
from hal.webnn.operators.specs import OperandSpec


class ActivationOperators(BuilderBase):
    @define_operator(input=ALL_TYPES)
    def clamp(
        self,
        input: MLOperand,
        *,
        min_value: float | None = None,
        max_value: float | None = None,
        label: str = "",
    ) -> MLOperand:
        """Clamp each element to a range, whose bounds are first cast to the input's type."""
        # Always pass both bounds: ONNX's defaults would clamp infinity to a finite value.
        bounds = []
        for name, value, default in (
            ("min_value", min_value, -math.inf),
            ("max_value", max_value, math.inf),
        ):
            bound = cast_number(name, default if value is None else value, input.data_type)
            bounds.append(np.array(default, input.data_type) if np.isnan(bound) else bound)
        if bounds[0] > bounds[1]:
            raise ValidationError(f"min_value {bounds[0]} is greater than max_value {bounds[1]}")
        return self._create_result(self._emitter.add_elementwise("Clip", input, *bounds), input)

    @define_operator(input=FLOAT_TYPES)
    def elu(self, input: MLOperand, *, alpha: float = 1, label: str = "") -> MLOperand:
        """Return x where x > 0, and alpha * (exp(x) - 1) elsewhere."""
        return self._emit_with_coefficients("Elu", input, alpha=alpha)

    @define_operator(input=FLOAT_TYPES)
    def hard_sigmoid(
        self, input: MLOperand, *, alpha: float = 0.2, beta: float = 0.5, label: str = ""
    ) -> MLOperand:
        """Return alpha * x + beta, clamped to [0, 1]."""
        return self._emit_with_coefficients("HardSigmoid", input, alpha=alpha, beta=beta)

    @define_operator(input=FLOAT_TYPES)
    def leaky_relu(self, input: MLOperand, *, alpha: float = 0.01, label: str = "") -> MLOperand:
        """Return x where x > 0, and alpha * x elsewhere."""
        return self._emit_with_coefficients("LeakyRelu", input, alpha=alpha)

    def _emit_with_coefficients(
        self, op_type: str, input: MLOperand, **options: float
    ) -> MLOperand:
        attrs = {
            name: parse_coefficient(name, value, input.data_type) for name, value in options.items()
        }
        return self._emit_unary(op_type, input, **attrs)

    @define_operator(input=FLOAT_TYPES)
    def linear(
        self, input: MLOperand, *, alpha: float = 1, beta: float = 0, label: str = ""
    ) -> MLOperand:
        """Return alpha * x + beta."""
        emitter = self._emitter
        value = emitter.cast_to_float32(input)
        for op_type, name, coefficient in (("Mul", "alpha", alpha), ("Add", "beta", beta)):
            number = np.array(parse_coefficient(name, coefficient, input.data_type), np.float32)
            value = emitter.add_elementwise(op_type, value, number)
        return self._create_result(emitter.add_cast(value, "float32", input.data_type), input)

    @define_operator(input=SIGNED_TYPES, slope="input")
    def prelu(self, input: MLOperand, slope: MLOperand, *, label: str = "") -> MLOperand:
        """Return x where x > 0, and slope * x elsewhere, with broadcasting."""
        emitter, shape = self._emitter, broadcast_shapes(input.shape, slope.shape)
        if input.data_type in FLOAT_TYPES:  # ONNX broadcasts only the slope
            x = input if input.shape == shape else emitter.add("Expand", input, shape)
            return self._create_result(emitter.add_elementwise("PRelu", x, slope), input, shape)
        zero = np.zeros((), input.data_type)
        negative_part = emitter.add("Mul", emitter.add("Min", input, zero), slope)
        return self._create_result(
            emitter.add("Add", emitter.add("Max", input, zero), negative_part), input, shape
        )

    @define_operator(input=OperandSpec(FLOAT_TYPES, min_rank=1))
    def softmax(self, input: MLOperand, axis: int, *, label: str = "") -> MLOperand:
        """Return exp(x), divided by its sum along `axis`."""
        value = self._emitter.add("Softmax", input, axis=parse_axis(axis, len(input.shape)))
        return self._create_result(value, input)

    @define_operator(input=FLOAT_TYPES)
    def gelu(self, input: MLOperand, *, label: str = "") -> MLOperand:
        """Return 0.5 * x * (1 + erf(x / sqrt(2)))."""
        return self._emit_unary("Gelu", input)

    @define_operator(input=FLOAT_TYPES)
    def hard_swish(self, input: MLOperand, *, label: str = "") -> MLOperand:
        """Return x * max(0, min(6, x + 3)) / 6."""
        return self._emit_unary("HardSwish", input)

    @define_operator(input=SIGNED_TYPES)
    def relu(self, input: MLOperand, *, label: str = "") -> MLOperand:
        """Return max(0, x)."""
        return self._emit_unary("Relu", input)

    @define_operator(input=FLOAT_TYPES)
    def sigmoid(self, input: MLOperand, *, label: str = "") -> MLOperand:
        """Return 1 / (1 + exp(-x))."""
        is_dequantized = is_standard_op(input._value.producer(), "DequantizeLinear")
        if input.data_type == "float16" or is_dequantized:
            return self._emit_unary("Sigmoid", input)
        # Backends compute Sigmoid to an absolute error of about 1e-7, but WebNN bounds the relative
        # error, including that of smaller results.
        emitter = self._emitter
        exponential = emitter.add_elementwise("Exp", emitter.add_elementwise("Neg", input))
        divisor = emitter.add_elementwise("Add", exponential, np.ones((), np.float32))
        value = emitter.add_elementwise("Reciprocal", divisor)
        self._sigmoid_inputs[value] = input._value
        return self._create_result(value, input)

    @define_operator(input=FLOAT_TYPES)
    def softplus(self, input: MLOperand, *, label: str = "") -> MLOperand:
        """Return log(1 + exp(x))."""
        return self._emit_unary("Softplus", input)

    @define_operator(input=FLOAT_TYPES)
    def softsign(self, input: MLOperand, *, label: str = "") -> MLOperand:
        """Return x / (1 + abs(x))."""
        return self._emit_unary("Softsign", input)

    @define_operator(input=FLOAT_TYPES)
    def tanh(self, input: MLOperand, *, label: str = "") -> MLOperand:
        """Return the hyperbolic tangent."""
        return self._emit_unary("Tanh", input)
