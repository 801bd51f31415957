"""Converts any valid graph to the normal form that the planner and the backends receive.

In that form, local functions are inlined, Constant nodes are initializers, no initializer is an
input, nodes are sorted topologically, unused nodes are removed, names are unique, and all shapes
are inferred from the inputs.
"""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import contextmanager

import onnx
import onnx_ir as ir
from onnx_ir.passes.common import InlinePass, NameFixPass

from hal.descriptors import Dim, TensorDesc
from hal.errors import ModelError
from hal.graph import limits, metadata_keys
from hal.graph.interface import Interface
from hal.graph.passes.base import run_passes
from hal.graph.passes.constant_lifting import lift_constants
from hal.graph.passes.dead_code_elimination import eliminate_dead_code
from hal.graph.passes.node_naming import name_nodes
from hal.graph.passes.shape_refresh import refresh_shapes
from hal.graph.passes.signature import normalize_dimension, normalize_signature
from hal.graph.passes.topological_sort import sort_nodes
from hal.graph.passes.transposed_padding import resolve_transposed_padding
from hal.graph.passes.unbind import canonicalize_unbinds
from hal.graph.traversal import iter_nodes
from hal.graph.value_info import describe_graph_io, get_shape

_DeclaredShape = tuple[Dim, ...] | None


def normalize_model(model: ir.Model, name: str) -> Interface:
    """Normalize `model` in place, and return its interface.

    Raises a `ModelError` that starts with `name` if the model is invalid.
    """
    with translate_model_errors(name):
        limits.check_size(model)
        _check_default_opset(model)
        normalize_signature(model)
        if model.functions:
            InlinePass()(model)
        canonicalize_graph(model)
        _check_domain_imports(model)
        declared_shapes = [get_shape(value) for value in model.graph.outputs]
        run_passes(model, [canonicalize_unbinds, refresh_shapes])
        if resolve_transposed_padding(model).modified:  # It needs the inferred weight shapes.
            refresh_shapes(model)
        return _create_interface(model, declared_shapes)


def canonicalize_graph(model: ir.Model) -> None:
    """Run the structural passes of normalization, which a rewritten graph needs again."""
    model.ir_version = max(model.ir_version, 4)  # IR version 3 requires initializers to be inputs.
    run_passes(model, [name_nodes, lift_constants, sort_nodes, eliminate_dead_code, NameFixPass()])


@contextmanager
def translate_model_errors(name: str) -> Iterator[None]:
    """Convert what onnx and onnx_ir raise for an invalid graph to a `ModelError` with the cause."""
    try:
        yield
    except (
        ValueError,
        TypeError,
        LookupError,
        RuntimeError,
        ir.passes.InvariantError,
        onnx.shape_inference.InferenceError,
        onnx.checker.ValidationError,
    ) as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        raise ModelError(f"{name} is not a valid model: {cause}") from error


def _check_default_opset(model: ir.Model) -> None:
    """Store the default domain's opset under "", and check that onnx supports it."""
    opsets = model.opset_imports
    if "ai.onnx" in opsets:
        opsets[""] = opsets.pop("ai.onnx")
    max_opset = onnx.defs.onnx_opset_version()
    if opsets.get("", 0) > max_opset:
        raise ValueError(
            f"it uses opset {opsets['']}, but the installed onnx supports at most {max_opset}. "
            "Upgrade onnx, or export for an older opset"
        )


def _check_domain_imports(model: ir.Model) -> None:
    """Check that the domain of each node is imported, and then import the default domain."""
    for node in iter_nodes(model.graph):
        if node.domain not in model.opset_imports:
            raise ValueError(
                f"node {node.name!r} is in the domain {node.domain or 'ai.onnx'!r}, "
                "for which the model imports no opset"
            )
    model.opset_imports.setdefault("", 21)


def _create_interface(model: ir.Model, declared_shapes: list[_DeclaredShape]) -> Interface:
    inputs = tuple(describe_graph_io(value) for value in model.graph.inputs)
    has_static_inputs = all(desc.static_shape is not None for desc in inputs)
    outputs = []
    for value, shape in zip(model.graph.outputs, declared_shapes, strict=True):
        if value.shape is None and shape is not None and isinstance(value.type, ir.TensorType):
            value.shape = ir.Shape([None] * len(shape))
        outputs.append(_merge_declared_shape(describe_graph_io(value), shape, has_static_inputs))
    metadata = dict(model.metadata_props)
    state = json.loads(metadata.pop(metadata_keys.STATE, "{}"))
    return Interface(inputs=inputs, outputs=tuple(outputs), state=state, metadata=metadata)


def _merge_declared_shape(
    desc: TensorDesc, declared_shape: _DeclaredShape, has_static_inputs: bool
) -> TensorDesc:
    """Fill the dimensions that inference left unknown from the shape that the file declares.

    A fixed batch size is ignored if the inputs are dynamic, because it is probably stale.
    """
    if desc.shape is None or declared_shape is None or len(declared_shape) != len(desc.shape):
        return desc
    if declared_shape and not has_static_inputs and isinstance(declared_shape[0], int):
        declared_shape = (None, *declared_shape[1:])
    shape = tuple(
        normalize_dimension(declared) if inferred is None else inferred
        for inferred, declared in zip(desc.shape, declared_shape, strict=True)
    )
    return desc.model_copy(update={"shape": shape})
