"""Reads and replaces the constant inputs of nodes."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike

from hal.descriptors import Array
from hal.graph.builder import GraphBuilder
from hal.graph.value_info import get_constant


def add_initializer(graph: ir.Graph, name: str, array: ArrayLike) -> ir.Value:
    """Add `array` to `graph` as an initializer, appending underscores to `name` if it is in use."""
    while name in graph.initializers:
        name += "_"
    return GraphBuilder(graph).constant(array, name=name)


def set_constant_input(node: ir.Node, index: int, array: Array) -> None:
    """Set input `index` of `node` to a new float32 initializer, which no other node shares."""
    assert node.graph is not None
    value = add_initializer(node.graph, f"{node.name}::{index}", np.asarray(array, np.float32))
    node.resize_inputs(max(len(node.inputs), index + 1))
    node.replace_input_with(index, value)


def get_constant_input(node: ir.Node, index: int) -> Array | None:
    """Return input `index` of `node`, or None if it is absent or not constant."""
    return get_constant(node.inputs[index]) if index < len(node.inputs) else None


def require_constant_input(node: ir.Node, index: int) -> Array:
    """Return input `index` of `node`, which must be constant."""
    constant = get_constant_input(node, index)
    assert constant is not None
    return constant
