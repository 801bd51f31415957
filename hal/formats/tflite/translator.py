"""Visits the operators of a subgraph in order and calls the converter of each."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

import numpy as np
import onnx

from hal.errors import DeclineError
from hal.formats.tflite.context import CONVERTERS, OperatorContext
from hal.formats.tflite.opaque import emit_opaque_node
from hal.formats.tflite.records import Operator, format_operator_name
from hal.formats.tflite.scope import Scope
from hal.formats.tflite.tensors import Tensor

MALFORMED_OPERATOR_ERRORS = (
    ValueError,
    IndexError,
    TypeError,
    ArithmeticError,
    onnx.shape_inference.InferenceError,
    onnx.checker.ValidationError,
)
"""The exceptions that a converter raises for invalid tensors or options."""

LITERT_STATE_REASON = "LiteRT owns the variables, hash tables and random number generators"

STATEFUL_PREFIXES = (
    "ASSIGN_VARIABLE",
    "CALL_ONCE",
    "HASHTABLE",
    "RANDOM",
    "READ_VARIABLE",
    "VAR_HANDLE",
)
_DATA_MOVEMENT_OPS = {
    "EXPAND_DIMS",
    "GATHER",
    "RESHAPE",
    "SLICE",
    "SQUEEZE",
    "STRIDED_SLICE",
    "TRANSPOSE",
}


class _OperatorError(ValueError):
    """An error whose message already names the operator."""


def convert_operators(scope: Scope, indices: Iterable[int]) -> None:
    """Convert the operators at `indices` of the scope's subgraph, in that order."""
    state, nested_operators = scope.emit.state, scope.session.nested_operators
    caller = state.origin, state.source
    for index in indices:
        operator = scope.subgraph.operators[index]
        name = state.origin = format_operator_name(scope.subgraph_index, index, operator)
        state.source = f"tflite.{operator.type}"
        if scope.depth:
            nested_operators[-1][1].add(name)
        else:
            nested_operators.append((name, set()))
        try:
            state.node_budget.consume(1 + len(operator.inputs))
            _convert_operator(scope, operator, name)
        except _OperatorError:
            raise
        except MALFORMED_OPERATOR_ERRORS as error:
            raise _OperatorError(f"operator {name}: {error}") from error
        if scope.depth:
            state.origin, state.source = caller


def convert_subgraph(scope: Scope, arguments: list[Tensor]) -> list[Tensor]:
    """Convert all operators of a new `scope` with `arguments` as inputs, and return its outputs."""
    graph = scope.subgraph
    if len(arguments) != len(graph.inputs):
        raise ValueError(
            f"subgraph {scope.subgraph_index} takes {len(graph.inputs)} inputs, "
            f"but {len(arguments)} are passed"
        )
    scope.emit.state.node_budget.consume(1 + len(graph.inputs) + len(graph.outputs))
    for index, argument in zip(graph.inputs, arguments, strict=True):
        scope.tensors[index] = argument.create_alias(graph.tensors[index])
    convert_operators(scope, range(len(graph.operators)))
    return [scope.get_tensor(index) for index in graph.outputs]


def _convert_operator(scope: Scope, operator: Operator, name: str) -> None:
    """Convert one operator, or emit an opaque node for it if it is declined."""
    session = scope.session
    inputs = [None if index < 0 else scope.get_tensor(index) for index in operator.inputs]
    outputs = [index for index in operator.outputs if index >= 0]
    op = OperatorContext(scope, operator, inputs, [scope.subgraph.tensors[i] for i in outputs])
    declines = (DeclineError, *MALFORMED_OPERATOR_ERRORS) if session.is_delegated else DeclineError
    try:
        _call_converter(op)
    except declines as error:
        scope.emit.state.origin = name
        session.has_malformed_operator |= not isinstance(error, DeclineError)
        if str(error):
            session.decline_reasons[name] = str(error)
        emit_opaque_node(op, str(error))
    if len(op.results) != len(outputs):
        raise ValueError(f"it has {len(outputs)} outputs, expected {len(op.results)}")
    scope.tensors |= {index: op.results[position] for position, index in enumerate(outputs)}
    scope.producer_names |= dict.fromkeys(outputs, name)


def _call_converter(op: OperatorContext) -> None:
    if op.type not in CONVERTERS:
        # A custom operator gets no reason, because a plugin may map it.
        raise DeclineError("" if op.operator.is_custom else "it has no conversion to ONNX")
    if op.scope.session.is_delegated and op.type.startswith(STATEFUL_PREFIXES):
        raise DeclineError(LITERT_STATE_REASON)
    for index in (*op.operator.inputs, *op.operator.outputs):
        if index >= 0 and (info := op.scope.subgraph.tensors[index]).has_unsupported_quant:
            raise DeclineError(f"tensor {info.name!r} has a custom or multi-axis quantization")
    if op.type in _DATA_MOVEMENT_OPS and (parts := op[0].complex_parts):
        real, imaginary = (_convert_complex_part(op, part) for part in parts)
        op.results[0] = Tensor(op.outputs[0], complex_parts=(real, imaginary))
    else:
        CONVERTERS[op.type](op)


def _convert_complex_part(op: OperatorContext, part: Tensor) -> Tensor:
    """Apply a data-movement operator to the real or the imaginary `part` of its first input."""
    info = replace(op.outputs[0], dtype=np.dtype(np.float32))
    part_op = replace(op, inputs=[part, *op.inputs[1:]], outputs=[info], results={})
    CONVERTERS[op.type](part_op)
    return part_op.results[0]
