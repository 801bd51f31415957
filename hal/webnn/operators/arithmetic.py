"""Element-wise arithmetic."""

from hal.webnn.arguments import broadcast_shapes
from hal.webnn.datatypes import (
    ALL_TYPES,
    FLOAT_TYPES,
    SIGNED_TYPES,
    MLOperandDataType,
    parse_data_type,
)
from hal.webnn.operand import MLOperand
from hal.webnn.operators.base import BuilderBase, define_operator


class ArithmeticOperators(BuilderBase):
    def _emit_binary(self, op_type: str, a: MLOperand, b: MLOperand) -> MLOperand:
        shape = broadcast_shapes(a.shape, b.shape)
        return self._create_result(self._emitter.add_elementwise(op_type, a, b), a, shape)

    @define_operator(a=ALL_TYPES, b="a")
    def add(self, a: MLOperand, b: MLOperand, *, label: str = "") -> MLOperand:
        """Return a + b, with broadcasting."""
        return self._emit_binary("Add", a, b)

    @define_operator(a=ALL_TYPES, b="a")
    def sub(self, a: MLOperand, b: MLOperand, *, label: str = "") -> MLOperand:
        """Return a - b, with broadcasting."""
        return self._emit_binary("Sub", a, b)

    @define_operator(a=ALL_TYPES, b="a")
    def mul(self, a: MLOperand, b: MLOperand, *, label: str = "") -> MLOperand:
        """Return a * b, with broadcasting."""
        for x, gate in ((a, b), (b, a)):
            if self._sigmoid_inputs.get(gate._value) is x._value:
                # Backends fuse x * Sigmoid(x) into SiLU, so do not use the decomposed sigmoid.
                return self._emit_binary("Mul", x, self._emit_unary("Sigmoid", x))
        return self._emit_binary("Mul", a, b)

    @define_operator(a=ALL_TYPES, b="a")
    def div(self, a: MLOperand, b: MLOperand, *, label: str = "") -> MLOperand:
        """Return a / b, with broadcasting. Integers round toward zero."""
        return self._emit_binary("Div", a, b)

    @define_operator(a=ALL_TYPES, b="a")
    def max(self, a: MLOperand, b: MLOperand, *, label: str = "") -> MLOperand:
        """Return the maximum of a and b, with broadcasting."""
        return self._emit_binary("Max", a, b)

    @define_operator(a=ALL_TYPES, b="a")
    def min(self, a: MLOperand, b: MLOperand, *, label: str = "") -> MLOperand:
        """Return the minimum of a and b, with broadcasting."""
        return self._emit_binary("Min", a, b)

    @define_operator(a=ALL_TYPES, b="a")
    def pow(self, a: MLOperand, b: MLOperand, *, label: str = "") -> MLOperand:
        """Return a to the power of b, with broadcasting."""
        emitter, data_type = self._emitter, a.data_type
        # The only integer types of ONNX's Pow are int32 and int64.
        pow_type = data_type if data_type in (*FLOAT_TYPES, "int32") else "int64"
        power = emitter.add_elementwise(
            "Pow",
            emitter.add_cast(a, data_type, pow_type),
            emitter.add_cast(b, data_type, pow_type),
        )
        return self._create_result(
            emitter.add_cast(power, pow_type, data_type), a, broadcast_shapes(a.shape, b.shape)
        )

    @define_operator(input=SIGNED_TYPES)
    def abs(self, input: MLOperand, *, label: str = "") -> MLOperand:
        """Return the absolute value."""
        return self._emit_unary("Abs", input)

    @define_operator(input=FLOAT_TYPES)
    def ceil(self, input: MLOperand, *, label: str = "") -> MLOperand:
        """Round each element up to an integer."""
        return self._emit_unary("Ceil", input)

    @define_operator(input=FLOAT_TYPES)
    def cos(self, input: MLOperand, *, label: str = "") -> MLOperand:
        """Return the cosine of each element, in radians."""
        return self._emit_unary("Cos", input)

    @define_operator(input=FLOAT_TYPES)
    def erf(self, input: MLOperand, *, label: str = "") -> MLOperand:
        """Return the error function."""
        return self._emit_unary("Erf", input)

    @define_operator(input=FLOAT_TYPES)
    def exp(self, input: MLOperand, *, label: str = "") -> MLOperand:
        """Return e to the power of each element."""
        return self._emit_unary("Exp", input)

    @define_operator(input=FLOAT_TYPES)
    def floor(self, input: MLOperand, *, label: str = "") -> MLOperand:
        """Round each element down to an integer."""
        return self._emit_unary("Floor", input)

    @define_operator(input=ALL_TYPES)
    def identity(self, input: MLOperand, *, label: str = "") -> MLOperand:
        """Return a copy, so that an input or a constant can be a graph output."""
        return self._emit_unary("Identity", input)

    @define_operator(input=FLOAT_TYPES)
    def log(self, input: MLOperand, *, label: str = "") -> MLOperand:
        """Return the natural logarithm."""
        return self._emit_unary("Log", input)

    @define_operator(input=SIGNED_TYPES)
    def neg(self, input: MLOperand, *, label: str = "") -> MLOperand:
        """Return -x."""
        return self._emit_unary("Neg", input)

    @define_operator(input=FLOAT_TYPES)
    def reciprocal(self, input: MLOperand, *, label: str = "") -> MLOperand:
        """Return 1 / x."""
        return self._emit_unary("Reciprocal", input)

    @define_operator(input=FLOAT_TYPES)
    def round_even(self, input: MLOperand, *, label: str = "") -> MLOperand:
        """Round each element to the nearest integer, with ties to even."""
        return self._emit_unary("Round", input)

    @define_operator(input=SIGNED_TYPES)
    def sign(self, input: MLOperand, *, label: str = "") -> MLOperand:
        """Return 1 where x > 0, -1 where x < 0, and 0 where x == 0."""
        return self._emit_unary("Sign", input)

    @define_operator(input=FLOAT_TYPES)
    def sin(self, input: MLOperand, *, label: str = "") -> MLOperand:
        """Return the sine of each element, in radians."""
        return self._emit_unary("Sin", input)

    @define_operator(input=FLOAT_TYPES)
    def sqrt(self, input: MLOperand, *, label: str = "") -> MLOperand:
        """Return the square root."""
        return self._emit_unary("Sqrt", input)

    @define_operator(input=FLOAT_TYPES)
    def tan(self, input: MLOperand, *, label: str = "") -> MLOperand:
        """Return the tangent of each element, in radians."""
        return self._emit_unary("Tan", input)

    @define_operator(input=ALL_TYPES)
    def cast(self, input: MLOperand, data_type: MLOperandDataType, *, label: str = "") -> MLOperand:
        """Convert to `data_type`. Floats are truncated to integers, and integers wrap around."""
        data_type = parse_data_type(data_type)
        value = self._emitter.add_cast(input, input.data_type, data_type)
        return self._create_result(value, input, data_type=data_type)
