"""Recognizes an LSTM, GRU or simple RNN cell that a loop body computes with primitive operators.

Each tensor of the body gets a symbolic expression. In it, `x` is the step's input, `h` the hidden
state, `c` the cell state, and `s` any affine function of `x` and `h`. The expression of the next
hidden state identifies the cell type.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from hal.descriptors import Array
from hal.formats.tflite.records import Operator
from hal.formats.tflite.scope import Scope

_LSTM_CELL_STATE = "ADD(MUL(LOGISTIC(s),TANH(s)),MUL(LOGISTIC(s),c))"
_LSTM = f"MUL(LOGISTIC(s),TANH({_LSTM_CELL_STATE}))"
_GRU = "ADD(MUL(LOGISTIC(s),h),MUL(SUB(1,LOGISTIC(s)),TANH(ADD(MUL(LOGISTIC(s),s),s))))"
_MAX_BODY_OPERATORS = 64


@dataclass
class RecurrentCell:
    """The parameters of an ONNX recurrent operator, with the gates in ONNX's order."""

    op_type: str
    input_weights: Array
    recurrent_weights: Array
    biases: Array
    """The input bias of each gate, then the recurrent bias of each gate."""


@dataclass
class _Expression:
    text: str
    matrices: tuple[Array, ...] = ()
    """The coefficients of each `s` in `text`: columns for `x`, then for `h`, then the bias."""


def match_cell(
    scope: Scope, x: int, states: list[tuple[int, int]], input_size: int, hidden_size: int
) -> RecurrentCell | None:
    """Return the cell that the loop body of `scope` computes, or None if it is no known cell.

    `x` is the tensor index of the step's input. `states` has the (input, output) tensor indices of
    `h`, and for an LSTM of `c`. `scope` must hold the body's loop-invariant tensors.
    """
    if len(scope.subgraph.operators) > _MAX_BODY_OPERATORS:
        return None
    expressions = {x: _Expression("x")}
    expressions |= {pair[0]: _Expression(name) for name, pair in zip("hc", states, strict=False)}
    for operator in scope.subgraph.operators:
        if not operator.options["fused_activation_function"]:
            results = _trace_operator(scope, operator, expressions, input_size, hidden_size)
            expressions |= zip(operator.outputs, results, strict=False)
    hidden, *others = (expressions.get(output, _Expression("")) for _, output in states)
    matrices, x_columns, h_columns = hidden.matrices, slice(input_size), slice(input_size, -1)
    if any(len(matrix) != hidden_size for matrix in matrices):
        return None
    recurrent_bias = np.zeros(hidden_size, np.float32)
    if hidden.text == _LSTM and [other.text for other in others] == [_LSTM_CELL_STATE]:
        if not all(map(np.array_equal, others[0].matrices, matrices[1:])):
            return None
        op_type, gates = "LSTM", [matrices[1], matrices[0], matrices[3], matrices[2]]
    elif hidden.text == _GRU and not others:
        update, second_update, reset, from_h, from_x = matrices
        if update is not second_update or from_h[:, x_columns].any() or from_x[:, h_columns].any():
            return None
        candidate = np.hstack([from_x[:, x_columns], from_h[:, h_columns], from_x[:, -1:]])
        op_type, gates, recurrent_bias = "GRU", [update, reset, candidate], from_h[:, -1]
    elif hidden.text == "TANH(s)" and not others:
        op_type, gates = "RNN", [matrices[0]]
    else:
        return None
    stacked = np.vstack(gates)
    recurrent_biases = np.pad(recurrent_bias, (len(stacked) - hidden_size, 0))
    biases = np.concatenate([stacked[:, -1], recurrent_biases])
    return RecurrentCell(op_type, stacked[:, x_columns], stacked[:, h_columns], biases)


def _trace_operator(
    scope: Scope,
    operator: Operator,
    expressions: dict[int, _Expression],
    input_size: int,
    hidden_size: int,
) -> list[_Expression]:
    """Return the expression of each output, or [] if the operator cannot be part of a cell."""
    op_type, options = operator.type, operator.options
    operands = [expressions.get(index) for index in operator.inputs]
    texts = [operand and operand.text for operand in operands]
    matrices = [matrix for operand in operands if operand for matrix in operand.matrices]
    constants = [_get_constant(scope, index) for index in operator.inputs]
    if op_type == "FULLY_CONNECTED" and texts[0] in ("x", "h") and not options["weights_format"]:
        weights, reads_x = constants[1], texts[0] == "x"
        if weights is None or weights.dtype != np.float32 or options["quant_spec"]:
            return []
        if weights.shape[1:] != (input_size if reads_x else hidden_size,):
            return []
        column_count = input_size + hidden_size + 1
        scope.emit.state.memory_budget.consume(4 * len(weights) * column_count)
        matrix = np.zeros((len(weights), column_count), np.float32)
        matrix[:, slice(input_size) if reads_x else slice(input_size, -1)] = weights
        has_bias = len(operator.inputs) > 2 and operator.inputs[2] >= 0
        return _add_bias(matrix, constants[2]) if has_bias else [_Expression("s", (matrix,))]
    if op_type == "ADD" and texts == ["s", "s"]:
        first, second = matrices
        return [_Expression("s", (first + second,))] if len(first) == len(second) else []
    if op_type == "ADD" and set(texts) == {"s", None}:
        return _add_bias(matrices[0], constants[texts.index(None)])
    if op_type == "SPLIT" and texts[1:] == ["s"] and _to_short_list(constants[0]) in ([1], [-1]):
        return [_Expression("s", (part,)) for part in np.split(matrices[0], len(operator.outputs))]
    if op_type == "STRIDED_SLICE" and texts[0] == "s":
        return _trace_slice(operator, matrices[0], *map(_to_short_list, constants[1:]))
    if op_type == "SUB" and _to_short_list(constants[0]) == [1]:
        operands[0] = _Expression("1")
    terms = [operand for operand in operands if operand]
    if op_type in ("ADD", "MUL"):
        terms.sort(key=lambda term: term.text)
    text = f"{op_type}({','.join(term.text for term in terms)})"
    if len(terms) < len(operands) or len(text) > len(_GRU):
        return []
    return [_Expression(text, tuple(matrix for term in terms for matrix in term.matrices))]


def _get_constant(scope: Scope, index: int) -> Array | None:
    """Return the data of tensor `index` if it is an unquantized constant."""
    tensor = scope.get_tensor(index) if index >= 0 and scope.has_tensor(index) else None
    return tensor.constant if tensor and not tensor.quant else None


def _to_short_list(array: Array | None) -> list[int]:
    return [] if array is None or array.size > 2 else list(array.reshape(-1).tolist())


def _add_bias(matrix: Array, bias: Array | None) -> list[_Expression]:
    if bias is None or bias.shape not in ((len(matrix),), (1, len(matrix))):
        return []
    matrix = matrix.copy()
    matrix[:, -1] += bias.reshape(-1)
    return [_Expression("s", (matrix,))]


def _trace_slice(
    operator: Operator, matrix: Array, starts: list[int], ends: list[int], strides: list[int]
) -> list[_Expression]:
    """Trace a STRIDED_SLICE that selects a range of features and the entire batch."""
    options = dict(operator.options)
    begin_mask, end_mask = options.pop("begin_mask", 0), options.pop("end_mask", 0)
    if any(options.values()) or strides != [1, 1] or not len(starts) == len(ends) == 2:
        return []
    if not ((begin_mask & 1 or not starts[0]) and end_mask & 1):
        return []
    features = slice(None if begin_mask & 2 else starts[1], None if end_mask & 2 else ends[1])
    return [_Expression("s", (matrix[features],))]
