"""Finds the operator that makes a shape unknown, so that a decline can name it."""

import onnx_ir as ir

from hal.graph.contrib.operators import get_contrib_operator
from hal.graph.schemas import get_schema
from hal.graph.value_info import has_static_shape
from hal.graph.view import Op


class UnknownShapeExplainer:
    """Traces values upstream. Results are memoized, so a whole graph takes linear time."""

    def __init__(self) -> None:
        self._origins: dict[ir.Value, ir.Node | None] = {}

    def explain(self, op: Op, value: ir.Value) -> str | None:
        """Return why the operand `value` of `op` has no static shape or no type.

        Returns None if the cause is an input of the graph.
        """
        if (origin := self._find_origin(value)) is None:
            return None
        name = f"{origin.domain}.{origin.op_type}".lstrip(".")
        schema = get_schema(origin.domain, origin.op_type, op.opsets.get(origin.domain))
        contrib = get_contrib_operator(origin)
        if schema is None and contrib is None:
            if origin in op.nodes:
                return (
                    f"no implementation of {name}: ONNX does not define it, and the backend "
                    "neither maps it nor infers its outputs"
                )
            return f"its inputs depend on {name}, whose output shapes no backend infers"
        cause = f"its input {contrib.size_input!r}" if contrib and contrib.size_input else "data"
        return f"the device needs static shapes, and an output shape of {name} depends on {cause}"

    def _find_origin(self, value: ir.Value) -> ir.Node | None:
        """Return the nearest node upstream of `value` whose inputs are all fully described."""
        path = []
        while value not in self._origins:
            path.append(value)
            node = value.producer()
            inputs = filter(None, node.inputs if node else ())
            unknown = next((v for v in inputs if v.type is None or not has_static_shape(v)), None)
            if unknown is None:
                self._origins[value] = node
            else:
                value = unknown
        self._origins |= dict.fromkeys(path, self._origins[value])
        return self._origins[value]
