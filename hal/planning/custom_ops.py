"""Shape inference for custom operators, which only their backends can provide."""

from collections.abc import Iterable

import onnx_ir as ir

from hal.graph.contrib.operators import get_contrib_operator
from hal.graph.schemas import get_schema
from hal.graph.shape_inference import infer_shapes
from hal.graph.traversal import get_name
from hal.graph.value_info import describe_value
from hal.graph.view import Graph
from hal.planning.candidates import Candidates
from hal.plugin.backend import Backend


def find_uninferred_values(model: ir.Model) -> dict[str, ir.Value]:
    """Return the outputs of custom operators whose type or static shape is unknown, by name."""
    return {
        get_name(value): value
        for node in model.graph
        if not get_schema(node.domain, node.op_type, model.opset_imports.get(node.domain))
        for value in node.outputs
        if value.name and describe_value(value).byte_size is None
        if value.type is None or not get_contrib_operator(node)
    }


def infer_custom_ops(model: ir.Model, backends: Iterable[Backend], candidates: Candidates) -> None:
    """Apply `Backend.infer` of `backends` to `model` in place, and propagate the results."""
    for backend in backends:
        if not (values := find_uninferred_values(model)):
            return
        try:
            descs = [desc for desc in backend.infer(Graph(model)) if desc.name in values]
        except Exception as error:
            reason = candidates.record_failure(backend, "its infer()", error)
            candidates.notes.append(f"{backend.name}: {reason}")
            continue
        for desc in descs:
            value = values[desc.name]
            if desc.dtype is not None:
                value.type = value.type or ir.TensorType(ir.DataType.from_numpy(desc.dtype))
            if desc.shape is not None:
                value.shape = ir.Shape(desc.shape)
        if descs:
            infer_shapes(model)
