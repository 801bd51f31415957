"""Lowers operators to kernels. An operator is supported if its lowering succeeds."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from hal.codegen.builder import Builder
from hal.codegen.expressions import DType, Expression, Opcode, select, to_expression
from hal.codegen.kernels.indexed import Indexed
from hal.codegen.ops import LOWERINGS, Node
from hal.codegen.statements import FunctionBuilder
from hal.codegen.symbolic import DynamicSizeError, Shape, is_static
from hal.codegen.target import Target
from hal.codegen.views import View
from hal.plugin import Array, DeclineError, Graph, Op, Operand, StaticShapesReason


def get_unsupported_reason(op: Op, target: Target) -> str | None:
    """Return the reason why `op` cannot be lowered for `target`, or None."""
    try:
        _GraphLowering(Builder(target)).lower_operator(op)
    except DynamicSizeError as error:
        return StaticShapesReason(error)
    except DeclineError as error:
        return str(error)
    return None


def lower_graph(graph: Graph, builder: Builder) -> tuple[list[View], list[View]]:
    """Add the kernels of `graph` to `builder`. Returns its inputs and outputs, all row-major."""
    lowering = _GraphLowering(builder)
    inputs = [lowering.get_view(operand) for operand in graph.inputs]
    for op in graph.ops:
        lowering.lower_operator(op)
    outputs, builder.fused_node_names = [], []
    for operand in graph.outputs:
        builder.node_name = lowering.producer_names.get(operand.value, operand.name)
        outputs.append(builder.make_contiguous(lowering.get_view(operand)))
    return inputs, outputs


class _GraphLowering:
    def __init__(self, builder: Builder) -> None:
        self._builder = builder
        self._views: dict[Any, View] = {}
        self._lowered_nodes: set[Any] = set()
        self.producer_names: dict[Any, str] = {}

    def get_view(self, operand: Operand) -> View:
        """Return the view that an earlier node produced, or that of a constant or an input."""
        if operand.value not in self._views:
            dtype, shape = _get_type(operand)
            if operand.is_constant:
                view = View.from_function(dtype, shape, lambda: np.asarray(operand.constant))
            elif operand.size_values is not None:
                view = self._materialize_sizes(operand.size_values, dtype)
            else:
                view = self._builder.allocate(dtype, shape)
                self._builder.require_buffer(view.buffer)
            self._views[operand.value] = view
        return self._views[operand.value]

    def _materialize_sizes(self, sizes: Array, dtype: DType) -> View:
        """Return folded shape arithmetic as data. The kernel is removed if nothing reads it."""
        for size in sizes.flat:
            if not is_static(size):
                self._builder.require_at_most(size, 2**31 - 1, "a size that is used as data")
                self._builder.require_at_most(-size, 2**31, "a negated size that is used as data")

        def emit_element(code: FunctionBuilder, indices: list[Expression]) -> Expression:
            value = to_expression(sizes.flat[0], dtype)
            for index, size in enumerate(sizes.flat[1:], 1):
                is_selected = Opcode.EQUAL(indices[0], index)
                value = code.bind("size", select(is_selected, to_expression(size, dtype), value))
            return value

        body = Indexed("sizes", dtype, [sizes.size], emit_element, [])
        return self._builder.compute(body, dtype, sizes.shape)

    def lower_operator(self, op: Op) -> None:
        """A quantized group runs as ONNX defines it: dequantize, compute in floats, quantize."""
        names = (Op(op.node, op.opsets) if op.quantized else op).user_names
        self._builder.node_name, *self._builder.fused_node_names = names
        for node in op.nodes:
            if node not in self._lowered_nodes:  # groups may share a DequantizeLinear
                self._lowered_nodes.add(node)
                self._lower_node(Op(node, op.opsets) if op.quantized else op)

    def _lower_node(self, op: Op) -> None:
        builder = self._builder
        if op.domain or op.type not in LOWERINGS:
            raise DeclineError(f"the {builder.target.name} backend has no kernel for {op.type}")
        if reason := builder.target.check_operator(op):
            raise DeclineError(reason)
        inputs = [operand and self.get_view(operand) for operand in op.inputs]
        for operand in filter(None, op.outputs):
            builder.require_buffer(builder.allocate(*_get_type(operand)).buffer)
        node = Node(op, inputs, partial(self._lower_subgraph, op.opsets))
        results = LOWERINGS[op.type](builder, node)
        views = [results] if isinstance(results, View) else results
        for operand, view in zip(op.outputs, views, strict=False):
            if operand is not None:
                self._views[operand.value] = self._check_result(view, operand)
                self.producer_names[operand.value] = builder.node_name

    def _check_result(self, view: View | None, operand: Operand) -> View:
        """Return `view` with the operand's sizes, which may be other forms of the same values."""
        dtype, shape = _get_type(operand)
        if view is None or (view.dtype, view.rank) != (dtype, len(shape)):
            raise DeclineError(f"its kernel does not produce {operand.desc}, as the model requires")
        for size, expected in zip(view.shape, shape, strict=True):
            self._builder.require_equal(size, expected)
        return view if view.shape == shape else replace(view, shape=shape)

    def _lower_subgraph(
        self, opsets: dict[str, int], graph: Any, inputs: Sequence[View]
    ) -> list[View]:
        self._views.update(zip(graph.inputs, inputs, strict=True))
        for node in graph:
            self._lower_node(Op(node, opsets))
        return [self.get_view(Operand(value)) for value in graph.outputs]


def _get_type(operand: Operand) -> tuple[DType, Shape]:
    dtype, shape = operand.dtype, operand.sizes
    if dtype is None or shape is None:
        raise DeclineError(f"the type or shape of {operand.name!r} is known only at run time")
    return dtype, shape
