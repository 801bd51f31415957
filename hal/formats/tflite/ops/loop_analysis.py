"""Recognizes a WHILE that iterates over sequences, as Keras's recurrent layers are converted to.

The body of such a loop gathers one row of each sequence by an induction variable, and copies an
entire buffer to write one row of it. A *slot* is an index into the loop's arguments and results.
"""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np
from onnx_ir import Value

from hal.formats.tflite.context import OperatorContext
from hal.formats.tflite.records import Operator, Subgraph
from hal.formats.tflite.tensors import Tensor
from hal.formats.tflite.translator import STATEFUL_PREFIXES

AffineVector = list[tuple[int, int]]
"""A short integer vector as a function of the iteration t. The element (a, b) is a + b * t."""

_T, _T_PLUS_ONE, _ZERO, _MINUS_ONE = (0, 1), (1, 1), (0, 0), (-1, 0)
_MAX_VECTOR_LENGTH = 8


@dataclass
class CountedLoop:
    """A loop that counts from 0 to `limit`."""

    body: Subgraph
    trip_count: int | None
    """The value of `limit`, or None if it is not constant."""
    limit: Value
    counter_slots: list[int]
    invariant_slots: list[int]
    row_reads: dict[int, int] = field(default_factory=dict)
    """Maps each body tensor that is row t of a sequence to the slot of that sequence."""
    row_writes: dict[int, int] = field(default_factory=dict)
    """Maps the slot of each output buffer to the body tensor that is written to its row t."""

    @property
    def state_slots(self) -> list[int]:
        """The slots that are no counter, invariant or output buffer."""
        other_slots = {*self.counter_slots, *self.invariant_slots, *self.row_writes}
        return [slot for slot in range(len(self.body.inputs)) if slot not in other_slots]


def match_counted_loop(op: OperatorContext) -> CountedLoop | None:
    """Analyze a WHILE operator. Return None if it is not a counted loop."""
    session, slots = op.scope.session, range(len(op.inputs))
    condition = session.get_subgraph(op.options["cond_subgraph_index"])
    body = session.get_subgraph(op.options["body_subgraph_index"])
    op.emit.state.node_budget.consume(len(condition.operators) + len(body.operators))
    slot_counts = map(len, (condition.inputs, body.inputs, body.outputs, op.outputs))
    if set(slot_counts) != {len(slots)} or not _is_pure(body):
        return None
    if not all(op[slot].values for slot in slots):
        return None
    invariants = [slot for slot in slots if body.inputs[slot] == body.outputs[slot]]
    initial = {slot: _to_affine_vector(op[slot]) for slot in slots}
    counters = [
        s for s in slots if s not in invariants and initial[s] == [_ZERO] and not op[s].rank
    ]
    arguments = {slot: initial[slot] for slot in invariants} | {slot: [_T] for slot in counters}
    vectors = _trace_affine_vectors(op, body, arguments)
    limit = _find_limit(op, condition, invariants, arguments)
    if limit is None or any(vectors.get(body.outputs[slot]) != [_T_PLUS_ONE] for slot in counters):
        return None
    trip_count = None if limit.const_value is None else int(limit.const_value.numpy())
    if trip_count is not None and trip_count < 1:
        return None
    loop = CountedLoop(body, trip_count, limit, counters, invariants)
    producers = {index: operator for operator in body.operators for index in operator.outputs}
    sequences = {body.inputs[s]: s for s in invariants if _has_row_count(op[s], trip_count)}
    for index, operator in producers.items():
        if operator.type == "GATHER" and not any(operator.options.values()):
            source, row = operator.inputs
            if source in sequences and vectors.get(row) == [_T] and not body.tensors[row].shape:
                loop.row_reads[index] = sequences[source]
    for slot in loop.state_slots:
        if _has_row_count(op[slot], trip_count) and not op[slot].quant:
            before, after = body.inputs[slot], body.outputs[slot]
            update = _match_row_write(producers, vectors, before, after, op[slot].rank)
            # DYNAMIC_UPDATE_SLICE clamps writes past the end of a short buffer to its last row.
            if update is not None and (trip_count or producers[after].type == "CONCATENATION"):
                loop.row_writes[slot] = update
    return loop


def _is_pure(body: Subgraph) -> bool:
    """Whether `body` has no side effects, so that operators with unused results can be dropped."""
    return not any(info.is_variable for info in body.tensors) and not any(
        op.is_custom or op.subgraph_indices or op.type.startswith(STATEFUL_PREFIXES)
        for op in body.operators
    )


def _has_row_count(tensor: Tensor, row_count: int | None) -> bool:
    return tensor.native_value.shape is not None and tensor.shape[:1] == (row_count,)


def _to_affine_vector(tensor: Tensor) -> AffineVector:
    """Convert a short constant integer vector. Return [] for any other tensor."""
    array = tensor.constant
    if (
        array is None
        or array.dtype.kind != "i"
        or array.size > _MAX_VECTOR_LENGTH
        or array.ndim > 1
    ):
        return []
    return [(item, 0) for item in array.reshape(-1).tolist()]


def _trace_affine_vectors(
    op: OperatorContext, graph: Subgraph, arguments: dict[int, AffineVector]
) -> dict[int, AffineVector]:
    """Return the tensors of `graph` that depend only on counters and constants, by index."""
    vectors = {graph.inputs[slot]: vector for slot, vector in arguments.items() if vector}
    for operator in graph.operators:
        for index in operator.inputs:
            info = graph.tensors[index]
            if index >= 0 and info.data is not None and info.dtype in (np.int32, np.int64):
                vectors[index] = _to_affine_vector(op.scope.session.load_constant(info))
        operands = [vectors.get(index, []) for index in operator.inputs]
        if not (operands and all(operands)) or operator.options["fused_activation_function"]:
            continue
        if operator.type == "ADD" and len(operands[0]) == len(operands[1]):
            result = [(a + c, b + d) for (a, b), (c, d) in zip(*operands, strict=True)]
        elif operator.type in ("CONCATENATION", "PACK"):
            result = [item for operand in operands for item in operand]
        else:
            result = operands[0] if operator.type in ("EXPAND_DIMS", "RESHAPE") else []
        is_short = 0 < len(result) <= _MAX_VECTOR_LENGTH
        if is_short and len(graph.tensors[operator.outputs[0]].shape) < 2:
            vectors[operator.outputs[0]] = result
    return vectors


def _find_limit(
    op: OperatorContext,
    condition: Subgraph,
    invariant_slots: list[int],
    arguments: dict[int, AffineVector],
) -> Value | None:
    """Return the loop limit if `condition` is a conjunction of `counter < invariant` terms."""
    emit, vectors = op.emit, _trace_affine_vectors(op, condition, arguments)
    invariants = {condition.inputs[slot]: op[slot] for slot in invariant_slots}
    limits: dict[int, Value] = {}
    for operator in condition.operators:
        match operator.type, operator.inputs:
            case "LESS", (counter, bound) if vectors.get(counter) == [_T]:
                if condition.tensors[bound].data is not None:
                    invariants[bound] = op.scope.session.load_constant(condition.tensors[bound])
                if bound not in invariants:
                    return None
                limit = emit.reshape(emit.cast(invariants[bound].native_value, np.int64), [])
            case "LOGICAL_AND", (first, second) if first in limits and second in limits:
                limit = emit("Min", limits[first], limits[second])
            case _:
                return None
        limits[operator.outputs[0]] = limit
    return limits.get(condition.outputs[0])


def _match_row_write(
    producers: dict[int, Operator],
    vectors: dict[int, AffineVector],
    before: int,
    after: int,
    rank: int,
) -> int | None:
    """If tensor `after` is tensor `before` with row t replaced, return the new row's index."""

    def get_operands(index: int, op_type: str) -> list[object]:
        operator = producers.get(index)
        if operator is None or operator.type != op_type or any(operator.options.values()):
            return []
        return [vectors.get(operand, operand) for operand in operator.inputs]

    zeros, full_sizes = [_ZERO] * (rank - 1), [_MINUS_ONE] * (rank - 1)
    match get_operands(after, "DYNAMIC_UPDATE_SLICE"), get_operands(after, "CONCATENATION"):
        case [buffer, int(row), start], _ if [buffer, start] == [before, [_T, *zeros]]:
            return row
        case _, [int(head), int(row), int(tail)]:
            expected_head = [before, [_ZERO, *zeros], [_T, *full_sizes]]
            expected_tail = [before, [_T_PLUS_ONE, *zeros], [_MINUS_ONE, *full_sizes]]
            operands = get_operands(head, "SLICE") + get_operands(tail, "SLICE")
            return row if operands == expected_head + expected_tail else None
    return None
