"""Normalizes the inputs and outputs of the main graph."""

import onnx_ir as ir

from hal.descriptors import Dim
from hal.graph.passes.base import graph_pass
from hal.graph.value_info import get_shape


@graph_pass
def normalize_signature(model: ir.Model) -> None:
    """Remove initializers from the inputs and duplicates from the outputs, and normalize shapes.

    Raises `ValueError` if there is no output, or if an input has no type.
    """
    graph = model.graph
    if not graph.outputs:
        raise ValueError("its graph has no outputs")
    inputs = [value for value in graph.inputs if not value.is_initializer()]
    outputs = dict.fromkeys(graph.outputs)
    for old_values, new_values in ((graph.inputs, inputs), (graph.outputs, outputs)):
        if len(new_values) != len(old_values):
            old_values.clear()
            old_values.extend(new_values)
    for value in graph.inputs:
        if value.type is None:
            raise ValueError(f"input {value.name!r} has no type, or an unsupported map type")
        if (shape := get_shape(value)) is not None:
            value.shape = ir.Shape(list(map(normalize_dimension, shape)))


def normalize_dimension(dimension: Dim) -> Dim:
    """Return None for the names that exporters write for an unnamed dynamic dimension."""
    return None if dimension in ("", "?", "-1", "None") else dimension
