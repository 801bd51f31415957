"""Replaces an operator by the function body that ONNX defines for it."""

import onnx
import onnx.inliner
import onnx_ir as ir

from hal.graph.extraction import extract_op
from hal.graph.schemas import get_default_attributes
from hal.graph.serialization import deserialize_with_weights, serialize_without_weights
from hal.graph.view import Op

_FUNCTION_DOMAIN = "hal.body"


def expand_function_body(op: Op, ir_version: int, opset: int | None = None) -> ir.Model | None:
    """Return a model of the body of `op`, in the body's opset, or None if there is no body.

    An operator may have bodies for several opsets. `opset` is the newest one to use.
    """
    schema = op.schema
    if op.quantized or schema is None:
        return None
    if not (schema.has_function or schema.has_context_dependent_function):  # type: ignore[attr-defined]
        return None
    model = extract_op(op, ir_version)
    node = model.graph[0]
    for attr in get_default_attributes(schema):
        if attr.name not in node.attributes:
            node.attributes.add(attr)
    body = _select_function_body(
        schema, node, op.opset if op.domain else min(op.opset, opset or op.opset)
    )
    if body is None:
        return None
    if op.type == "Celu":  # The body's alpha has shape [1], which would broadcast a scalar input.
        for attribute in (a for inner in body.node for a in inner.attribute if a.HasField("t")):
            attribute.t.ClearField("dims")
    body.domain = node.domain = _FUNCTION_DOMAIN
    model.opset_imports.update(
        {_FUNCTION_DOMAIN: 1, **{i.domain: i.version for i in body.opset_import}}
    )
    proto, weights = serialize_without_weights(model)
    proto.functions.append(body)
    try:
        return deserialize_with_weights(onnx.inliner.inline_local_functions(proto), weights)
    except (RuntimeError, onnx.checker.ValidationError):  # SerdeError is a RuntimeError
        return None


def _select_function_body(
    schema: onnx.defs.OpSchema, node: ir.Node, opset: int
) -> onnx.FunctionProto | None:
    """Return the newest body that is not newer than `opset`, or else the oldest one."""
    context_free_versions = schema.function_opset_versions  # type: ignore[attr-defined]
    versions = sorted(schema.all_function_opset_versions)  # type: ignore[attr-defined]
    version = max((v for v in versions if v <= opset), default=versions[0])
    if version in context_free_versions:
        data = schema.get_function_with_opset_version(version)  # type: ignore[attr-defined]
    elif any(value is not None and value.type is None for value in node.inputs):
        return None
    else:
        input_types = [
            (ir.serde.serialize_value(value).type if value else onnx.TypeProto())
            for value in node.inputs
        ]
        try:
            data = schema.get_context_dependent_function_with_opset_version(  # type: ignore[attr-defined]
                version,
                ir.serde.serialize_node(node).SerializeToString(),
                [input_type.SerializeToString() for input_type in input_types],
            )
        except RuntimeError:  # onnx generates the body as text, in which some names do not parse.
            return None
    body = onnx.FunctionProto.FromString(data)
    return body if body.node else None
