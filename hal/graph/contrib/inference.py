"""Runs the shape rules of contrib operators inside onnx's shape inference.

onnx infers a graph in one pass only if each operator has a schema. The schemas are registered in a
private domain, so that onnx's checker and other libraries still see no contrib operator.
"""

import atexit
from contextlib import suppress
from functools import cache, partial
from typing import Any

import onnx
from onnx.defs import OpSchema

from hal.fork import create_fork_safe_lock
from hal.graph.contrib.definition import ContribOperator, InputTypes
from hal.graph.contrib.operators import CONTRIB_OPERATORS

_INFERENCE_DOMAIN = "hal.contrib"
_NAME_PREFIX = "HalContrib"
"""Importing `onnx.reference` fails if two domains have an operator of the same name."""
_registration_lock = create_fork_safe_lock()


def enable_contrib_inference(proto: onnx.ModelProto) -> None:
    """Move the contrib nodes of `proto` to the domain in which onnx infers their outputs."""
    has_contrib_nodes = False
    graphs = [proto.graph]
    for graph in graphs:
        for node in graph.node:
            if (node.domain, op_type := node.op_type) in CONTRIB_OPERATORS:
                node.domain, node.op_type = _INFERENCE_DOMAIN, _NAME_PREFIX + op_type
                has_contrib_nodes = True
            elif op_type in ("If", "Loop", "Scan"):
                graphs += [attribute.g for attribute in node.attribute]
    if has_contrib_nodes:
        proto.opset_import.add(domain=_INFERENCE_DOMAIN, version=1)
        with _registration_lock:
            _register_schemas()


@cache
def _register_schemas() -> None:
    for operator in CONTRIB_OPERATORS.values():
        schema = OpSchema(_NAME_PREFIX + operator.op_type, _INFERENCE_DOMAIN, 1)
        schema.set_type_and_shape_inference_function(partial(_infer_outputs, operator))
        onnx.defs.register_schema(schema)
        # onnx would otherwise release the Python callback after the interpreter has exited.
        atexit.register(onnx.defs.deregister_schema, schema.name, 1, _INFERENCE_DOMAIN)


def _infer_outputs(operator: ContribOperator, context: Any) -> None:
    # An invalid node stays untyped. The expansion or the backend then reports the cause.
    with suppress(ArithmeticError, LookupError, TypeError, ValueError):
        outputs = operator.infer(InputTypes(context))[: context.get_num_outputs()]
        for index, (element_type, shape) in enumerate(outputs):
            if element_type:
                type_proto = onnx.helper.make_tensor_type_proto(element_type, shape)
                context.set_output_type(index, type_proto)
