"""Finds nodes that violate their schema, for which a lenient backend could give wrong results."""

from functools import cache
from typing import Any

import onnx
import onnx_ir as ir
from onnx.defs import OpSchema
from onnx_ir import serde

from hal.errors import format_choices
from hal.graph.schemas import format_type, get_schema
from hal.graph.traversal import get_name, iter_nodes, iter_subgraphs
from hal.graph.value_info import has_static_shape

_TypeStrings = tuple[str | None, ...]
"""For each input or output: its type, "" if that is unknown, or None if it is omitted."""


def check_nodes(model: ir.Model) -> None:
    """Raise `ValueError` for the first node with invalid operands, attributes or types."""
    opsets = model.opset_imports
    for node in iter_nodes(model.graph):
        if schema := get_schema(node.domain, node.op_type, opsets.get(node.domain)):
            attrs = tuple((attr.name, attr.type) for attr in node.attributes.values())
            inputs = tuple(map(_get_type_string, node.inputs))
            outputs = tuple(map(_get_type_string, node.outputs))
            error = _find_attribute_error(schema, attrs)
            if error := error or _find_operand_error(schema, inputs, outputs):
                raise ValueError(
                    f"node {node.name!r} ({node.op_type}, opset {opsets[node.domain]}) {error}"
                )


def find_shape_error(model: ir.Model) -> str | None:
    """Describe the first node whose input shapes are incompatible, or return None.

    onnx's inference has false positives, so use this only to explain another failure.
    """
    for node in model.graph:
        schema = get_schema(node.domain, node.op_type, model.opset_imports.get(node.domain))
        inputs = [value for value in node.inputs if value]
        is_typed = all(value.type and value.shape is not None for value in inputs)
        if schema and is_typed and not (has_static_shape(node.outputs[0]) or iter_subgraphs(node)):
            types = {get_name(value): serde.serialize_value(value).type for value in inputs}
            try:
                onnx.shape_inference.infer_node_outputs(schema, serde.serialize_node(node), types)
            except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError) as error:
                shapes = " and ".join(str(value.shape) for value in inputs)
                return f"node {node.name!r} ({node.op_type}) rejects the shapes {shapes}: {error}"
    return None


def _get_type_string(value: ir.Value | None) -> str | None:
    if value is None or not value.name:
        return None
    return format_type(value.type) if value.type else ""


@cache
def _find_attribute_error(
    schema: OpSchema, attrs: tuple[tuple[str, ir.AttributeType], ...]
) -> str | None:
    declared: Any = schema.attributes
    present = dict(attrs)
    for name, attribute_type in attrs:
        if name not in declared:
            # The prefix "__" is reserved for tools, and LayerNormalization allows any name.
            if not name.startswith("__") and schema.name != "LayerNormalization":
                return f"has no attribute {name!r}; {format_choices(name, declared)}"
        elif attribute_type is not (expected := ir.AttributeType(declared[name].type.value)):
            return f"needs {expected.name} for its attribute {name!r}, not {attribute_type.name}"
    missing = (name for name, attr in declared.items() if attr.required and name not in present)
    return next((f"lacks the attribute {name!r}" for name in missing), None)


@cache
def _find_operand_error(
    schema: OpSchema, inputs: _TypeStrings, outputs: _TypeStrings
) -> str | None:
    allowed = {c.type_param_str: c.allowed_type_strs for c in schema.type_constraints}
    bound_types: dict[str, tuple[str, str]] = {}
    for side, formals, types, min_count, max_count in (
        ("input", schema.inputs, inputs, schema.min_input, schema.max_input),
        ("output", schema.outputs, outputs, schema.min_output, schema.max_output),
    ):
        if len(types) < min_count or any(actual is not None for actual in types[max_count:]):
            return f"cannot have {len(types)} {side}(s)"
        for index, actual in enumerate(types):
            if not actual:
                continue
            formal = formals[min(index, len(formals) - 1)]
            description = f"its {side} {formal.name!r}"
            if actual not in allowed.get(formal.type_str, [formal.type_str]):
                return f"cannot have {actual} as {description}"
            bound_type, bound_by = bound_types.setdefault(formal.type_str, (actual, description))
            if bound_type != actual and formal.is_homogeneous:
                return (
                    f"has {bound_type} as {bound_by} but {actual} as {description}, "
                    "and the types must be equal"
                )
    return None
