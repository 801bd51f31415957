"""Queries of ONNX's operator schemas."""

from collections.abc import Iterator
from functools import cache
from typing import Any

import onnx
import onnx_ir as ir
from onnx.defs import OpSchema


@cache
def get_schema(domain: str, op_type: str, opset: int | None) -> OpSchema | None:
    """Return the schema of an operator in `opset`, or None if ONNX defines none."""
    try:
        return None if opset is None else onnx.defs.get_schema(op_type, opset, domain)
    except onnx.defs.SchemaError:
        return None


@cache
def get_default_attributes(schema: OpSchema) -> tuple[ir.Attr, ...]:
    """Return the default values of the attributes in `schema` that have one."""
    defaults = (attribute.default_value for attribute in schema.attributes.values())
    return tuple(ir.serde.deserialize_attribute(proto) for proto in defaults if proto.name)


@cache
def _get_formal_parameters(schema: OpSchema) -> tuple[list[tuple[str, str]], list[tuple[str, str]]]:
    """Return (name, type variable) of each input, and of each output."""
    return (
        [(formal.name, formal.type_str) for formal in schema.inputs],
        [(formal.name, formal.type_str) for formal in schema.outputs],
    )


def iter_typed_parameters(node: ir.Node, schema: OpSchema) -> Iterator[tuple[str, str, str]]:
    """Yield (formal name, type variable, actual type) of each input and output of known type.

    For example ("A", "T", "tensor(float)").
    """
    for formals, values in zip(
        _get_formal_parameters(schema), (node.inputs, node.outputs), strict=True
    ):
        for index, value in enumerate(values if formals else ()):
            if value is not None and value.type is not None:
                yield *formals[min(index, len(formals) - 1)], format_type(value.type)


def format_type(value_type: Any) -> str:
    """Format an onnx_ir type as schemas do: "tensor(float)", "seq(tensor(int64))"."""
    if isinstance(value_type, ir.SequenceType):
        return f"seq({format_type(value_type.elem_type)})"
    if isinstance(value_type, ir.OptionalType):
        return f"optional({format_type(value_type.elem_type)})"
    return _format_tensor_type(value_type.dtype)


@cache
def _format_tensor_type(dtype: ir.DataType) -> str:
    return f"tensor({dtype.name.lower()})"
