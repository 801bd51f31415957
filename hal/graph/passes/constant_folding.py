"""Evaluates, at compile time, the nodes that do not depend on the content of any input."""

from __future__ import annotations

import math
import warnings
from collections.abc import Iterable, Sequence

import numpy as np
import onnx_ir as ir

from hal.descriptors import Array, Dim
from hal.graph import metadata_keys
from hal.graph.passes.base import graph_pass
from hal.graph.passes.constant_lifting import replace_with_initializer
from hal.graph.passes.dead_code_elimination import remove_unused_nodes
from hal.graph.qdq_groups import find_qdq_groups
from hal.graph.schemas import get_schema
from hal.graph.shape_inference import infer_node_outputs, infer_shapes
from hal.graph.traversal import get_name, iter_nodes, iter_subgraphs
from hal.graph.value_info import (
    get_constant,
    get_dtype,
    get_shape,
    has_static_shape,
    is_standard_op,
)
from hal.ops.kernels import evaluate_node

_RANDOM_OPERATOR_PREFIXES = ("Random", "Bernoulli", "Multinomial")
_MIN_SIZE_LIMIT_BYTES = 16 << 20
_MAX_GROWTH_FACTOR = 4
"""Allows int8 and float16 weights to become float32, but prevents folding a large Expand."""


@graph_pass
def fold_constants(model: ir.Model) -> bool:
    """Replace constant nodes and shape arithmetic by their results. QDQ groups are not folded."""
    graph, is_modified = model.graph, False
    failed_nodes: set[ir.Node] = set()
    while _fold_nodes(model, failed_nodes):
        is_modified = True
        remove_unused_nodes(graph)
        if not all(has_static_shape(value) for node in graph for value in node.outputs):
            infer_shapes(model)
        elif not any(map(_evaluate_shape_node, graph)):
            break
    return is_modified


def has_foldable_nodes(model: ir.Model) -> bool:
    """Return whether `fold_constants` may change `model`. The test is cheap and conservative."""
    return any(
        node.op_type in ("CastLike", "Shape", "Size") or is_foldable(model, node)
        for node in model.graph
    )


def is_random(node: ir.Node) -> bool:
    """Return whether two runs of `node` on equal inputs may give different outputs."""
    return any(
        inner.op_type.startswith(_RANDOM_OPERATOR_PREFIXES) or _may_be_training_dropout(inner)
        for inner in iter_nodes([node])
    )


def _may_be_training_dropout(node: ir.Node) -> bool:
    mode = node.inputs[2] if is_standard_op(node, "Dropout") and len(node.inputs) > 2 else None
    return mode is not None and (mode.const_value is None or bool(mode.const_value.numpy()))


def _fold_nodes(model: ir.Model, failed_nodes: set[ir.Node]) -> bool:
    """Visit each node once, and return whether the graph changed."""
    graph, is_modified = model.graph, False
    grouped_nodes = {node for group in find_qdq_groups(graph).values() for node in group.nodes}
    for node in list(graph):
        if node in grouped_nodes or node in failed_nodes:
            continue
        results = _evaluate_shape_node(node)
        if results is None and _convert_cast_like(node):
            is_modified = True
            continue
        if results is None and is_foldable(model, node):
            results = evaluate_constant_node(model, node)
            if results is None:
                failed_nodes.add(node)
        if results is not None:
            for value, result in zip(node.outputs, results, strict=False):
                if value.name:
                    replace_with_initializer(graph, value, ir.Tensor(result))
            graph.remove(node, safe=True)
            is_modified = True
    return is_modified


def _evaluate_shape_node(node: ir.Node) -> list[Array] | None:
    """Evaluate Shape, Size, or a Gather of static dimensions from a partly dynamic Shape."""
    dimensions: Sequence[Dim] | None = None
    if is_standard_op(node, "Shape") or is_standard_op(node, "Size"):
        dimensions = _get_selected_dimensions(node)
    elif (
        is_standard_op(node, "Gather") and (data := node.inputs[0]) and (source := data.producer())
    ):
        indices = get_constant(node.inputs[1])
        shape = _get_selected_dimensions(source) if is_standard_op(source, "Shape") else None
        if indices is not None and shape:
            sizes = np.array([dim if isinstance(dim, int) else -1 for dim in shape], np.int64)
            is_in_range = ((-len(shape) <= indices) & (indices < len(shape))).all()
            is_static = is_in_range and (sizes[indices] >= 0).all()
            return [np.asarray(sizes[indices])] if is_static else None
    static_sizes = [dim for dim in dimensions or () if isinstance(dim, int)]
    if dimensions is None or len(static_sizes) < len(dimensions):
        return None
    return [np.array(math.prod(static_sizes) if node.op_type == "Size" else static_sizes, np.int64)]


def _get_selected_dimensions(node: ir.Node) -> tuple[Dim, ...] | None:
    """Return the dimensions of the first input, between the attributes `start` and `end`."""
    shape = get_shape(node.inputs[0]) if node.inputs[0] else None
    selection = slice(node.attributes.get_int("start"), node.attributes.get_int("end"))
    return None if shape is None else shape[selection]


def _convert_cast_like(node: ir.Node) -> bool:
    """Convert a CastLike with a known target type to a Cast, which may then be foldable."""
    target = node.inputs[-1] if is_standard_op(node, "CastLike") else None
    if target is None or target.dtype is None:
        return False
    node.op_type = "Cast"
    node.resize_inputs(1)
    node.attributes.add(ir.AttrInt64("to", target.dtype.value))
    return True


def is_foldable(model: ir.Model, node: ir.Node) -> bool:
    """Return whether `node` has only constant inputs, and may be replaced by its results."""
    return (
        all(value is None or value.const_value is not None for value in node.inputs)
        and metadata_keys.WEIGHT_BITS not in node.metadata_props
        and not is_random(node)
        and not iter_subgraphs(node)
        and get_schema(node.domain, node.op_type, model.opset_imports.get(node.domain)) is not None
        and _is_within_size_limit(node, map(_estimate_byte_count, node.outputs))
    )


def _estimate_byte_count(value: ir.Value) -> int:
    """Estimate the size of `value` in bytes.

    An unknown dimension counts as 1, and an unknown type as one byte.
    """
    static_sizes = [dim for dim in get_shape(value) or () if isinstance(dim, int)]
    return math.prod(static_sizes) * (get_dtype(value) or np.dtype("u1")).itemsize


def _is_within_size_limit(node: ir.Node, output_byte_counts: Iterable[int]) -> bool:
    input_bytes = sum(_estimate_byte_count(value) for value in node.inputs if value)
    return sum(output_byte_counts) <= max(_MIN_SIZE_LIMIT_BYTES, _MAX_GROWTH_FACTOR * input_bytes)


def evaluate_constant_node(model: ir.Model, node: ir.Node) -> list[Array] | None:
    """Return the outputs of `node`, or None if it must remain in the graph."""
    if not all(map(has_static_shape, node.outputs)):
        # An input that was folded in this pass may determine a size: check it before allocating.
        outputs = infer_node_outputs(node, model.opset_imports.get(node.domain))
        if not _is_within_size_limit(node, map(_estimate_byte_count, outputs)):
            return None
    feed = {get_name(value): get_constant(value) for value in node.inputs if value}
    try:
        with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
            results = evaluate_node(ir.serde.serialize_node(node), dict(model.opset_imports), feed)
    except Exception:  # A backend then runs the node, or reports why it cannot.
        return None
    arrays = [np.asarray(r, order="C") for r in results if isinstance(r, np.ndarray | np.generic)]
    if len(arrays) != len(node.outputs) or any(array.dtype.kind in "OSU" for array in arrays):
        return None
    for value, array in zip(node.outputs, arrays, strict=True):
        if get_dtype(value) not in (None, array.dtype):
            return None
    return arrays if _is_within_size_limit(node, (array.nbytes for array in arrays)) else None
