"""Infers symbolic shapes node by node, and folds shape arithmetic into expressions.

An operator's shapes come from its rule here, which adds guards; or from onnx, if that only copies
dimensions; or from its expansion into other operators.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Any

import numpy as np
import onnx_ir as ir

from hal.descriptors import Array
from hal.errors import DeclineError
from hal.graph.contrib.expansion import expand_contrib_nodes, list_contrib_operators
from hal.graph.function_expansion import expand_function_body
from hal.graph.normalization import canonicalize_graph
from hal.graph.passes.constant_folding import evaluate_constant_node, is_foldable
from hal.graph.passes.constant_lifting import replace_with_initializer
from hal.graph.passes.dead_code_elimination import remove_unused_nodes
from hal.graph.shape_inference import infer_node_outputs, infer_shapes
from hal.graph.size_annotations import get_size_values, get_sizes, set_size_values, set_sizes
from hal.graph.symbolic.compute_rules import (
    COMPUTE_RULES,
    infer_layer_normalization,
    infer_recurrent,
)
from hal.graph.symbolic.element_rules import INTEGER_TYPES, infer_elements
from hal.graph.symbolic.guards import Guards, UnresolvedError
from hal.graph.symbolic.layout_rules import LAYOUT_RULES, infer_split
from hal.graph.symbolic.node import MAX_ELEMENT_COUNT, SymbolicNode, map_elements
from hal.graph.symbolic.symbol_names import SymbolNamer
from hal.graph.traversal import get_dependencies, iter_subgraphs
from hal.graph.value_info import get_shape, has_static_shape
from hal.graph.view import Op
from hal.ops.sizes import Size

_MIN_OPSET = 9
"""The rules do not cover the broadcasting and the attributes of older opsets."""
_MAX_EXPRESSION_LENGTH = 1000
"""A longer size counts as unknown, which bounds the time that a long chain of operators takes."""
_RULE_ERRORS = (UnresolvedError, DeclineError, LookupError, ValueError, ArithmeticError, TypeError)
"""Rules do not validate nodes. An invalid one stays unresolved, and a backend reports it."""

_PartialShape = Sequence[Size | None] | None
_SHARED_SHAPE_RULES: dict[str, Callable[[SymbolicNode], _PartialShape]] = {
    **LAYOUT_RULES,
    **COMPUTE_RULES,
}
_PER_OUTPUT_RULES = {
    **dict.fromkeys(["GRU", "LSTM", "RNN"], infer_recurrent),
    "LayerNormalization": infer_layer_normalization,
    "Split": infer_split,
}
_INDEPENDENT_INPUT_PREFIXES = ("CastLike", "Gather", "Reduce", "Unsqueeze")
"""Operators with several tensor inputs whose shapes do not constrain each other."""
_DATA_DEPENDENT_TYPES = ("Compress", "NonMaxSuppression", "NonZero", "Unique")
_SIZE_OPERANDS = {
    **dict.fromkeys(["Expand", "OneHot", "Pad", "Reshape", "Split", "Tile", "TopK"], slice(1, 2)),
    **dict.fromkeys(["ConstantOfShape", "Range"], slice(None)),
    **dict.fromkeys(["Resize", "Slice"], slice(1, None)),
}
"""The inputs whose elements determine an operator's output shape."""


@dataclass
class SymbolicShapes:
    """What must be read and checked at run time for the inferred sizes to hold."""

    guards: Guards
    symbol_sources: list[tuple[str, str, int]] = field(default_factory=list)
    """(symbol, value name, axis) of each dynamic input axis, and of each data-dependent axis."""
    data_dependent_nodes: set[ir.Node] = field(default_factory=set)
    """The nodes at whose outputs a new symbol starts."""
    unresolved_nodes: set[ir.Node] = field(default_factory=set)
    """The other nodes whose output sizes, or constraints on their inputs, have no expression."""


def infer_symbolic_shapes(model: ir.Model) -> SymbolicShapes:
    """Give each value of a normalized `model` its sizes, and fold shape arithmetic, in place.

    A folded value becomes a constant, or an extra graph input with `size_values`. A value with a
    data-dependent axis becomes an extra graph output. A size that has no expression becomes None.
    """
    namer = SymbolNamer()
    for value in model.graph.inputs:
        if isinstance(value.type, ir.TensorType) and (shape := get_shape(value)) is not None:
            # Some exporters give every dynamic axis one name, which then implies no equality.
            names = [dim if shape.count(dim) == 1 else None for dim in shape]
            sizes = [
                dim if isinstance(dim, int) else namer.bind_axis(value, axis, names[axis])
                for axis, dim in enumerate(shape)
            ]
            set_sizes(value, tuple(sizes))
    guards = Guards(symbol for symbol, _, _ in namer.sources)
    return _GraphInference(model, guards, namer).run()


def infer_rewrite_shapes(model: ir.Model, op: Op) -> SymbolicShapes:
    """Like `infer_symbolic_shapes`, for a `model` that replaces `op`. It adds no symbol."""
    _copy_input_sizes(model, op)
    return _GraphInference(model, Guards()).run()


class _GraphInference:
    """One pass over the main graph of `model`. Without a `namer`, it creates no symbols."""

    def __init__(self, model: ir.Model, guards: Guards, namer: SymbolNamer | None = None) -> None:
        self.result = SymbolicShapes(guards, namer.sources if namer else [])
        self.elements = {
            value: elements
            for value in model.graph.inputs
            if (elements := get_size_values(value)) is not None
        }
        self._model = model
        self._opsets = dict(model.opset_imports)
        self._guards = guards
        self._namer = namer
        self._data_values = set(model.graph.inputs) - self.elements.keys()
        """The values that depend on the content of an input."""
        self._folded_constants: set[ir.Value] = set()
        self._expansion_shapes: dict[Hashable, list[_PartialShape]] = {}
        """By node signature, because expanding is slow and a model repeats its layers."""

    def run(self) -> SymbolicShapes:
        """Infer all nodes, then write the final expressions and remove the folded nodes."""
        graph = self._model.graph
        self.infer_nodes()
        for value in (*graph.inputs, *(value for node in graph for value in node.outputs)):
            if not has_static_shape(value) and (sizes := get_sizes(value)) is not None:
                set_sizes(value, tuple(map(self._guards.resolve, sizes)))
        size_inputs = []
        for value, elements in self.elements.items():
            node = value.producer()
            if node is None or value.dtype not in INTEGER_TYPES:
                continue
            elements = map_elements(self._guards.resolve, elements)
            if not self._fold_constant(node, elements):
                size_inputs.append(ir.Value(name=value.name, type=value.type, shape=value.shape))
                set_size_values(size_inputs[-1], elements)
                value.replace_all_uses_with(size_inputs[-1], replace_graph_outputs=True)
        remove_unused_nodes(graph)
        graph.inputs.extend(v for v in size_inputs if v.uses() or v.is_graph_output())
        return self.result

    def infer_nodes(self) -> None:
        """Store the shapes of each node's outputs, and record their elements."""
        for node in list(self._model.graph):
            if not self._fold_constant_node(node):
                self._infer_node(node)

    def _infer_node(self, node: ir.Node) -> None:
        op = Op(node, self._opsets)
        elements = [self.elements.get(value) if value else None for value in node.inputs]
        symbolic_node = SymbolicNode(op, self._guards, elements)
        dependencies = get_dependencies(node)
        has_rules = not node.domain and op.opset >= _MIN_OPSET
        is_static = all(map(has_static_shape, (*dependencies, *op.writes)))
        if not is_static or any(value in self.elements for value in dependencies):
            self._store_shapes(op, self._infer_output_shapes(symbolic_node, has_rules))
        shape = node.outputs[0].shape
        is_small = (
            shape is not None
            and shape.is_static()
            and math.prod(shape.numpy()) <= MAX_ELEMENT_COUNT
        )
        if has_rules and len(node.outputs) == 1 and shape is not None and is_small:
            with suppress(*_RULE_ERRORS):
                self._store_elements(node, infer_elements(symbolic_node, shape.numpy()))
                return
        if not self._data_values.isdisjoint(dependencies):
            self._data_values.update(node.outputs)

    def _infer_output_shapes(self, node: SymbolicNode, has_rules: bool) -> Sequence[_PartialShape]:
        op = node.op
        if iter_subgraphs(op.node) or not (has_rules or op.domain):
            return []
        try:
            if has_rules and op.type in _SHARED_SHAPE_RULES:
                return [_SHARED_SHAPE_RULES[op.type](node)] * len(op.node.outputs)
            if has_rules and op.type in _PER_OUTPUT_RULES:
                return _PER_OUTPUT_RULES[op.type](node)
            # onnx assumes that the inputs of a node fit each other, and gives no guard for that.
            tensor_count = sum(shape not in ([], [1]) for shape in node.get_shapes())
            if has_rules and (tensor_count < 2 or op.type.startswith(_INDEPENDENT_INPUT_PREFIXES)):
                shapes = _infer_with_onnx(node)
                if all(map(_is_complete, shapes)):
                    return shapes
            signature = node.get_signature()
            if signature not in self._expansion_shapes:
                self._expansion_shapes[signature] = self._infer_from_expansion(node)
            return self._expansion_shapes[signature]
        except _RULE_ERRORS:
            return []

    def _infer_from_expansion(self, node: SymbolicNode) -> list[_PartialShape]:
        op = node.op
        body: ir.Model | None
        if list_contrib_operators(op):
            body, _ = expand_contrib_nodes(op, self._model.ir_version, self._opsets[""])
        else:
            body = expand_function_body(op, self._model.ir_version)
        if body is None:
            return []
        canonicalize_graph(body)
        infer_shapes(body)
        outer_values = _copy_input_sizes(body, op)
        inference = _GraphInference(body, self._guards)
        for value, outer_value in outer_values.items():
            if outer_value in self.elements:
                inference.elements[value] = self.elements[outer_value]
        inference.infer_nodes()
        if inference.result.unresolved_nodes:
            return []
        shapes = dict(zip(op.writes, map(get_sizes, body.graph.outputs), strict=True))
        return list(map(shapes.get, op.node.outputs))

    def _store_shapes(self, op: Op, shapes: Sequence[_PartialShape]) -> None:
        for value, shape in zip_longest(op.node.outputs, shapes[: len(op.node.outputs)]):
            if not value.name:
                continue
            if not _is_complete(shape):
                shape = _merge_static_sizes(value, shape)
                if shape is not None and self._namer and self._is_data_dependent(op):
                    shape = [
                        self._namer.bind_axis(value, axis) if size is None else size
                        for axis, size in enumerate(shape)
                    ]
                    self.result.data_dependent_nodes.add(op.node)
                    if not value.is_graph_output():
                        self._model.graph.outputs.append(value)
                else:
                    self.result.unresolved_nodes.add(op.node)
            if shape is not None and _is_complete(shape):
                sizes = tuple(size for size in shape if size is not None)
                with suppress(UnresolvedError):
                    for size in sizes:
                        self._guards.require_at_most(0, size)
                    set_sizes(value, sizes)
                    continue
            self.result.unresolved_nodes.add(op.node)
            static_sizes = _merge_static_sizes(value, None)
            value.shape = None if static_sizes is None else ir.Shape(static_sizes)

    def _is_data_dependent(self, op: Op) -> bool:
        operands = op.node.inputs[_SIZE_OPERANDS.get(op.type, slice(0))]
        is_dependent = op.type in _DATA_DEPENDENT_TYPES or not self._data_values.isdisjoint(
            operands
        )
        return is_dependent and not op.domain

    def _store_elements(self, node: ir.Node, elements: Array) -> None:
        if _is_complete(list(elements.flat)) and not self._fold_constant(node, elements):
            self.elements[node.outputs[0]] = elements

    def _fold_constant(self, node: ir.Node, elements: Array) -> bool:
        """Replace the output of `node` by a constant if all `elements` are integers."""
        dtype = node.outputs[0].dtype
        if dtype is None or not all(isinstance(element, int) for element in elements.flat):
            return False
        self._replace_with_constants(node, [elements.astype(dtype.numpy())])
        return True

    def _fold_constant_node(self, node: ir.Node) -> bool:
        """Evaluate a node whose inputs have become constant in this pass."""
        if self._folded_constants.isdisjoint(node.inputs) or not is_foldable(self._model, node):
            return False
        arrays = evaluate_constant_node(self._model, node)
        if arrays is not None:
            self._replace_with_constants(node, arrays)
        return arrays is not None

    def _replace_with_constants(self, node: ir.Node, arrays: Sequence[Array]) -> None:
        graph = self._model.graph
        for value, array in zip(node.outputs, arrays, strict=True):
            if value.name:
                replace_with_initializer(graph, value, ir.Tensor(np.asarray(array)))
                self._folded_constants.add(graph.initializers[value.name])
        graph.remove(node, safe=True)


def _copy_input_sizes(model: ir.Model, op: Op) -> dict[ir.Value, ir.Value]:
    """Annotate the inputs of a `model` that replaces `op`, and map them to the operands of `op`."""
    operands = {value.name: value for value in op.reads}
    outer_values = {value: operands[value.name] for value in model.graph.inputs}
    for value, outer_value in outer_values.items():
        if (sizes := get_sizes(outer_value)) is not None:
            set_sizes(value, sizes)
        set_size_values(value, get_size_values(outer_value))
    return outer_values


def _is_complete(sizes: _PartialShape) -> bool:
    return sizes is not None and all(
        size is not None and len(str(size)) <= _MAX_EXPRESSION_LENGTH for size in sizes
    )


def _merge_static_sizes(value: ir.Value, shape: _PartialShape) -> list[Any] | None:
    """Return the known sizes of `shape`, and the integers that onnx inferred for other axes."""
    dims = get_shape(value) if isinstance(value.type, ir.TensorType) else None
    if shape is None:
        return None if dims is None else [dim if isinstance(dim, int) else None for dim in dims]
    dims = dims if dims is not None and len(dims) == len(shape) else (None,) * len(shape)
    return [
        size if _is_complete([size]) else dim if isinstance(dim, int) else None
        for size, dim in zip(shape, dims, strict=True)
    ]


def _infer_with_onnx(node: SymbolicNode) -> list[_PartialShape]:
    """onnx treats an expression as a label, which it copies to the outputs."""
    op = node.op
    sizes: dict[object, Size] = {
        str(size): size for value in op.reads for size in get_sizes(value) or ()
    }
    outputs = infer_node_outputs(op.node, op.opsets.get(op.domain))
    shapes = {value.name: get_shape(value) for value in outputs}
    return [
        None if shape is None else [d if isinstance(d, int) else sizes.get(d) for d in shape]
        for shape in (
            shapes.get(value.name, None if value.name else ()) for value in op.node.outputs
        )
    ]
