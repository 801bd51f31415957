"""The builder with which a plugin's `hal_map_node` hook rewrites an operator."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import onnx_ir as ir

from hal.graph import metadata_keys
from hal.graph.builder import GraphBuilder
from hal.graph.extraction import extract_nodes
from hal.graph.schemas import get_schema
from hal.graph.shape_inference import infer_shapes
from hal.graph.traversal import get_name
from hal.graph.validation import check_nodes
from hal.graph.value_info import describe_value, get_shape
from hal.graph.view import Op, Operand


class Mapper(GraphBuilder):
    """Collects the nodes that replace one operator. Inputs are its operands or the mapper's values.

    The hook returns the values that replace the operator's outputs. Plans, profiles and errors
    still name the user's node, and nodes that replace a custom operator have it as their `source`.

    A quantized group is mapped in real numbers: the mapper dequantizes its operands, and applies
    its activation and quantization to the results.
    """

    opset = 21
    """The ONNX opset of the added nodes. A hook may change it."""

    def __init__(self, op: Op, hints: Any = None) -> None:
        super().__init__(prefix=op.name)
        self.op = op
        self.hints = hints
        """The plugin's compile-time hints, as an instance of its `hints_model`."""
        self._operand_values: dict[Operand, ir.Value] = {}
        if op.domain:
            self.node_metadata = {metadata_keys.SOURCE: f"{op.domain}.{op.type}"}

    def add_node(
        self,
        op_type: str,
        inputs: Sequence[Operand | ir.Value | None],
        attrs: Mapping[str, Any] | None = None,
        *,
        outputs: int | Sequence[ir.Value] = 1,
        domain: str = "",
        name: str | None = None,
    ) -> Sequence[ir.Value]:
        """Add a node, and return its outputs. A standard operator must exist in `opset`."""
        for item in inputs:
            if not isinstance(item, Operand | ir.Value | None):
                raise TypeError(f"{op_type} cannot read {item!r}: wrap it in mapper.constant()")
        if not domain and not get_schema("", op_type, self.opset):
            raise ValueError(f"ONNX has no operator {op_type!r} in mapper.opset {self.opset}")
        return super().add_node(op_type, inputs, attrs, outputs=outputs, domain=domain, name=name)

    def convert_input(self, item: Operand | ir.Value) -> ir.Value:
        """Return the value of an input. An operand of a quantized group is dequantized first."""
        if isinstance(item, ir.Value):
            return item
        if item not in self._operand_values:
            value = _copy_value(item.value)
            if item.quant and (dequantized := self.op.node.inputs[self.op.inputs.index(item)]):
                value = self._copy_node(dequantized.producer(), value)
            self._operand_values[item] = value
        return self._operand_values[item]

    def repeat(self, *inputs: Operand | ir.Value | None, **attrs: Any) -> Sequence[ir.Value]:
        """Add the operator itself, in its own opset, with other inputs or attributes.

        Without `inputs` it keeps its own. An attribute of None is removed. The result includes the
        optional outputs that the operator skips.
        """
        op, self.opset = self.op, self.op.opsets[""]
        attrs, output_count = {**op.node.attributes, **attrs}, len(op.outputs)
        return self.add_node(
            op.type, inputs or op.inputs, attrs, outputs=output_count, domain=op.domain
        )

    def build_model(self, results: Any, ir_version: int) -> ir.Model:
        """Return a model of the added nodes, whose outputs are the `results` of the hook.

        The planner calls this. Raises `ValueError` or `TypeError` if the mapping is invalid.
        """
        op = self.op
        results = list(results) if isinstance(results, list | tuple) else [results]
        if len(results) != len(op.writes):
            raise ValueError(f"it returned {len(results)} values for {len(op.writes)} outputs")
        outputs: list[ir.Value] = []
        for result, original in zip(results, op.writes, strict=True):
            if not isinstance(result, Operand | ir.Value):
                raise TypeError(f"it returned {result!r}, which is not a value of the mapper")
            if isinstance(result, Operand) or result.producer() is None or result in outputs:
                result = self.add("Identity", result)
            result = self._requantize_result(result, original)
            result.name = original.name
            outputs.append(result)
        opsets = {node.domain: 1 for node in self.nodes} | op.opsets | {"": self.opset}
        model = extract_nodes(self.nodes, map(get_name, outputs), opsets, ir_version)
        infer_shapes(model)
        check_nodes(model)
        for output, original in zip(model.graph.outputs, op.writes, strict=True):
            if _has_type_conflict(output, original):
                actual, expected = describe_value(output), describe_value(original)
                raise ValueError(f"it gives {actual} where {expected} is needed")
            output.type = original.type or output.type
            output.shape = output.shape if original.shape is None else original.shape
        return model

    def _requantize_result(self, result: ir.Value, output: ir.Value) -> ir.Value:
        """Apply to `result` the activation and QuantizeLinear that produce a group's `output`."""
        node = output.producer()
        if node is None or (node is self.op.node and self.op.type == node.op_type):
            return result
        previous = None if node is self.op.node else node.inputs[0]
        result = self._requantize_result(result, previous) if previous else result
        return self._copy_node(node, result)

    def _copy_node(self, node: Any, first_input: ir.Value) -> ir.Value:
        other_inputs = (value and _copy_value(value) for value in node.inputs[1:])
        return self.add_node(node.op_type, [first_input, *other_inputs], dict(node.attributes))[0]


def _copy_value(value: ir.Value) -> ir.Value:
    """Return an unconnected copy, so that the values of the user's graph gain no consumers."""
    return ir.Value(
        name=value.name, type=value.type, shape=value.shape, const_value=value.const_value
    )


def _has_type_conflict(first: ir.Value, second: ir.Value) -> bool:
    """Return whether the element types, ranks or static sizes differ where both are known."""
    if first.dtype and second.dtype and first.dtype != second.dtype:
        return True
    first_shape, second_shape = get_shape(first), get_shape(second)
    if first_shape is None or second_shape is None:
        return False
    return len(first_shape) != len(second_shape) or any(
        isinstance(a, int) and isinstance(b, int) and a != b
        for a, b in zip(first_shape, second_shape, strict=True)
    )
