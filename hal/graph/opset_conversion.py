"""Converts nodes between opsets without changing what they compute."""

from collections.abc import Iterable
from functools import cache
from typing import NamedTuple

import onnx
import onnx.version_converter
import onnx_ir as ir
from onnx.defs import OpSchema

from hal.graph.schemas import get_schema, iter_typed_parameters
from hal.graph.serialization import deserialize_with_weights, serialize_without_weights
from hal.graph.traversal import iter_nodes
from hal.graph.value_info import get_constant, is_standard_op

_FORWARD_COMPATIBLE_SINCE = {
    **dict.fromkeys(("Add", "Cast", "Div", "Identity", "Mul", "Reshape", "Shape", "Sub"), 7),
    **dict.fromkeys(("DequantizeLinear", "Pad", "QuantizeLinear", "Resize", "Transpose"), 13),
}
"""A node of this opset or a later one is valid, with the same semantics, in every newer opset."""
_STABLE_SINCE_OPSET_13 = {"Cast", "CastLike", "Squeeze", "Transpose", "Unsqueeze"}
"""Their later schemas only add types and attributes for those types, and edit the text."""
_CONVERTER_BUG_OPSETS = {"Scan": 9, "GroupNormalization": 21}
"""The operand shapes change at these opsets, which onnx's converter does not handle correctly."""
_CONVERTER_ERRORS = (
    RuntimeError,
    ValueError,
    onnx.version_converter.ConvertError,
    onnx.shape_inference.InferenceError,
)


class ConversionFailure(NamedTuple):
    """The result of `convert_to_opset` for a model that has no equivalent in the target opset."""

    reason: str


def is_opset_invariant(nodes: Iterable[ir.Node], opset: int, target: int) -> bool:
    """Return whether `nodes` have the same semantics in both opsets, and need no conversion."""
    return opset == target or all(
        _is_node_invariant(node, opset, target) for node in iter_nodes(nodes)
    )


def convert_to_opset(model: ir.Model, target: int) -> ir.Model | ConversionFailure:
    """Return a copy of `model` in the opset `target`. It shares the weights."""
    opset = model.opset_imports[""]
    if is_opset_invariant(model.graph, opset, target):
        copy = model.clone()  # Each call of onnx's converter takes milliseconds.
        copy.opset_imports[""] = target
        return copy
    failure = ConversionFailure(
        f"its definition in opset {opset} cannot be converted to opset {target}"
    )
    if any(_has_converter_bug(node, opset, target) for node in iter_nodes(model.graph)):
        return failure
    proto, weights = serialize_without_weights(model)
    try:
        converted = onnx.version_converter.convert_version(proto, target)
    except _CONVERTER_ERRORS:
        return failure
    return deserialize_with_weights(converted, weights)


def _has_converter_bug(node: ir.Node, opset: int, target: int) -> bool:
    if is_standard_op(node, "Resize") and opset == 10 < target:
        # Resize-10 rounds up when it downsamples, but the converter writes nearest_mode="floor".
        scales = get_constant(node.inputs[1])
        is_nearest = node.attributes.get_string("mode", "nearest") == "nearest"
        return is_nearest and (scales is None or bool((scales < 1).any()))
    bug_opset = _CONVERTER_BUG_OPSETS.get(node.op_type, 0)
    return not node.domain and (opset < bug_opset) != (target < bug_opset)


def _is_node_invariant(node: ir.Node, opset: int, target: int) -> bool:
    """Return whether both schemas differ only in types, and the target allows those of `node`."""
    if node.domain or _FORWARD_COMPATIBLE_SINCE.get(node.op_type, target) <= opset < target:
        return True
    old, new = (get_schema("", node.op_type, version) for version in (opset, target))
    if (old and old.since_version) == (new and new.since_version):
        return True
    if old is None or new is None:
        return False
    if node.op_type in _STABLE_SINCE_OPSET_13 and min(opset, target) >= 13:
        if not node.attributes.keys() <= new.attributes.keys():
            return False
    elif _get_comparison_key(old) != _get_comparison_key(new):
        return False
    allowed = {c.type_param_str: c.allowed_type_strs for c in new.type_constraints}
    is_typed = all(value.type for value in (*node.inputs, *node.outputs) if value and value.name)
    return is_typed and all(
        actual in allowed.get(variable, [variable])
        for _, variable, actual in iter_typed_parameters(node, new)
    )


@cache
def _get_comparison_key(schema: OpSchema) -> object:
    """Return a key that is equal for schemas that differ only in their allowed types.

    A schema without a doc string gets its version in the key, so it equals no other version.
    """
    parameters = [
        (f.name, f.type_str, f.option, f.description) for f in (*schema.inputs, *schema.outputs)
    ]
    attributes = {n: (a.default_value, a.description) for n, a in schema.attributes.items()}
    return schema.doc or schema.since_version, schema.deprecated, parameters, attributes
