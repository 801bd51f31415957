"""Comparisons and logic. Booleans are uint8: outputs are 0 or 1, and any nonzero input is true."""

from hal.webnn.arguments import broadcast_shapes
from hal.webnn.datatypes import ALL_TYPES, FLOAT_TYPES, DataTypes
from hal.webnn.operand import MLOperand
from hal.webnn.operators.base import BuilderBase, define_operator

_BOOLEAN_TYPES: DataTypes = ("uint8",)


class LogicalOperators(BuilderBase):
    def _emit_predicate(
        self, op_type: str, *operands: MLOperand, negate: bool = False
    ) -> MLOperand:
        emitter, shape = self._emitter, broadcast_shapes(*(operand.shape for operand in operands))
        is_logical = op_type in ("And", "Or", "Xor", "Not")
        inputs = map(emitter.cast_to_bool, operands) if is_logical else operands
        condition = emitter.add_elementwise(op_type, *inputs)
        condition = emitter.add_elementwise("Not", condition) if negate else condition
        return self._create_result(emitter.cast_to_uint8(condition), operands[0], shape, "uint8")

    @define_operator(a=ALL_TYPES, b="a")
    def equal(self, a: MLOperand, b: MLOperand, *, label: str = "") -> MLOperand:
        """Return 1 where a == b, with broadcasting."""
        return self._emit_predicate("Equal", a, b)

    @define_operator(a=ALL_TYPES, b="a")
    def not_equal(self, a: MLOperand, b: MLOperand, *, label: str = "") -> MLOperand:
        """Return 1 where a != b, with broadcasting. NaN is unequal to every value."""
        return self._emit_predicate("Equal", a, b, negate=True)

    @define_operator(a=ALL_TYPES, b="a")
    def greater(self, a: MLOperand, b: MLOperand, *, label: str = "") -> MLOperand:
        """Return 1 where a > b, with broadcasting."""
        return self._emit_predicate("Greater", a, b)

    @define_operator(a=ALL_TYPES, b="a")
    def greater_or_equal(self, a: MLOperand, b: MLOperand, *, label: str = "") -> MLOperand:
        """Return 1 where a >= b, with broadcasting."""
        return self._emit_predicate("GreaterOrEqual", a, b)

    @define_operator(a=ALL_TYPES, b="a")
    def lesser(self, a: MLOperand, b: MLOperand, *, label: str = "") -> MLOperand:
        """Return 1 where a < b, with broadcasting."""
        return self._emit_predicate("Less", a, b)

    @define_operator(a=ALL_TYPES, b="a")
    def lesser_or_equal(self, a: MLOperand, b: MLOperand, *, label: str = "") -> MLOperand:
        """Return 1 where a <= b, with broadcasting."""
        return self._emit_predicate("LessOrEqual", a, b)

    @define_operator(a=_BOOLEAN_TYPES, b="a")
    def logical_and(self, a: MLOperand, b: MLOperand, *, label: str = "") -> MLOperand:
        """Return 1 where neither a nor b is 0, with broadcasting."""
        return self._emit_predicate("And", a, b)

    @define_operator(a=_BOOLEAN_TYPES, b="a")
    def logical_or(self, a: MLOperand, b: MLOperand, *, label: str = "") -> MLOperand:
        """Return 1 where a or b is not 0, with broadcasting."""
        return self._emit_predicate("Or", a, b)

    @define_operator(a=_BOOLEAN_TYPES, b="a")
    def logical_xor(self, a: MLOperand, b: MLOperand, *, label: str = "") -> MLOperand:
        """Return 1 where exactly one of a and b is 0, with broadcasting."""
        return self._emit_predicate("Xor", a, b)

    @define_operator(a=_BOOLEAN_TYPES)
    def logical_not(self, a: MLOperand, *, label: str = "") -> MLOperand:
        """Return 1 where a is 0."""
        return self._emit_predicate("Not", a)

    @define_operator(a=FLOAT_TYPES)
    def is_nan(self, a: MLOperand, *, label: str = "") -> MLOperand:
        """Return 1 where a is NaN."""
        return self._emit_predicate("IsNaN", a)

    @define_operator(a=FLOAT_TYPES)
    def is_infinite(self, a: MLOperand, *, label: str = "") -> MLOperand:
        """Return 1 where a is infinite, of either sign."""
        return self._emit_predicate("IsInf", a)

    @define_operator(condition=_BOOLEAN_TYPES, true_value=ALL_TYPES, false_value="true_value")
    def where(
        self,
        condition: MLOperand,
        true_value: MLOperand,
        false_value: MLOperand,
        *,
        label: str = "",
    ) -> MLOperand:
        """Select `true_value` where `condition` is not 0, else `false_value`, with broadcasting."""
        emitter, shape = (
            self._emitter,
            broadcast_shapes(condition.shape, true_value.shape, false_value.shape),
        )
        value = emitter.add_elementwise(
            "Where", emitter.cast_to_bool(condition), true_value, false_value
        )
        return self._create_result(value, true_value, shape)
