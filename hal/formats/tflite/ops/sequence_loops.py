"""Converts a WHILE that iterates over sequences to one recurrent operator, or else to a Scan.

As a Loop, its run time would be quadratic in the sequence length, mostly as per-node overhead.
"""

from __future__ import annotations

from collections.abc import Callable
from itertools import permutations

import numpy as np
from onnx_ir import Value

from hal.formats.tflite.context import OperatorContext
from hal.formats.tflite.emitter import SLICE_END, Emitter, get_dtype, get_shape, set_type
from hal.formats.tflite.ops.cells import RecurrentCell, match_cell
from hal.formats.tflite.ops.loop_analysis import CountedLoop, match_counted_loop
from hal.formats.tflite.scope import Scope
from hal.formats.tflite.tensors import Tensor
from hal.formats.tflite.translator import convert_operators

ScanStep = Callable[[Emitter, list[Value], list[Value]], list[Value]]
"""Maps (emitter, one row of each sequence, state) to the next state and then the step's outputs."""


def emit_scan(
    emit: Emitter, step: ScanStep, sequences: list[Value], state: list[Value], reverse: bool = False
) -> list[Value]:
    """Add a Scan over axis 0. Return the final state, then each output of `step`, stacked."""
    body, shapes = emit.create_nested(), [get_shape(value) or (None,) for value in sequences]
    state_inputs = [body.add_input("state", get_dtype(value), get_shape(value)) for value in state]
    rows = [
        body.add_input("step", get_dtype(value), shape[1:])
        for value, shape in zip(sequences, shapes, strict=True)
    ]
    body_outputs = [body.add_output(value) for value in step(body, rows, state_inputs)]
    attrs = {"body": body.graph, "num_scan_inputs": len(sequences)}
    if reverse:
        attrs["scan_input_directions"] = [1] * len(sequences)
        attrs["scan_output_directions"] = [1] * (len(body_outputs) - len(state))
    outputs = emit.add_untyped("Scan", [*state, *sequences], attrs, output_count=len(body_outputs))
    for index, (output, body_output) in enumerate(zip(outputs, body_outputs, strict=True)):
        row_shape = get_shape(body_output)
        stacked_shape = None if row_shape is None else (shapes[0][0], *row_shape)
        shape = get_shape(state[index]) if index < len(state) else stacked_shape
        set_type(output, get_dtype(body_output), shape)
    return list(outputs)


def emit_recurrent_node(
    emit: Emitter, cell: RecurrentCell, sequence: Value, state: list[Value], reverse: bool = False
) -> list[Value]:
    """Add ONNX's operator for `cell`. Return the final state, then each step's hidden state."""
    outputs, *final_state = emit.add_typed(
        cell.op_type,
        1 + len(state),
        sequence,
        *(array[None] for array in (cell.input_weights, cell.recurrent_weights, cell.biases)),
        None,
        *(emit("Unsqueeze", value, [0]) for value in state),
        hidden_size=cell.recurrent_weights.shape[1],
        direction="reverse" if reverse else None,
        linear_before_reset=1 if cell.op_type == "GRU" else None,
    )
    return [*(emit("Squeeze", value, [0]) for value in final_state), emit("Squeeze", outputs, [1])]


class _NotScannableError(Exception):
    """Aborts the conversion of a loop body whose values change shape between iterations."""


def try_convert_sequence_loop(op: OperatorContext) -> bool:
    """Convert a WHILE if it iterates over sequences, and return whether it was converted."""
    loop = match_counted_loop(op)
    if loop is None or not (loop.state_slots or loop.row_writes):
        return False
    preheader = _hoist_invariants(op, loop)
    results = _convert_to_cell(op, loop, preheader) or _convert_to_scan(op, loop, preheader)
    if results is None:
        return False
    emit, count = op.emit, op.emit("Max", loop.limit, 0)
    for slot, info in enumerate(op.outputs):
        if slot in loop.invariant_slots:
            op.results[slot] = op[slot].create_alias(info)
        elif slot in loop.counter_slots:
            op.set_output(count, index=slot)
        elif loop.trip_count:
            op.set_output(results[slot], index=slot)
        elif slot in loop.row_writes:
            written_rows = emit.slice_axis(results[slot], 0, 0, count)
            unchanged_rows = emit.slice_axis(op.get_raw(slot), 0, count, SLICE_END)
            op.set_output(emit("Concat", written_rows, unchanged_rows, axis=0), index=slot)
        else:
            has_iterated = emit("Greater", count, 0)
            op.set_output(emit.select(has_iterated, results[slot], op.get_raw(slot)), index=slot)
    return True


def _gather_rows(emit: Emitter, loop: CountedLoop, sequence: Value | None) -> Value:
    """Return the rows of `sequence` that the loop reads, or for None the iteration numbers.

    Engines require at least one step, so a dynamic trip count of 0 gets one dummy row.
    """
    if sequence is not None and loop.trip_count:
        return sequence
    rows = emit("Range", np.array(0, np.int64), loop.limit, 1)
    rows = rows if sequence is None else emit("Gather", sequence, rows)
    if loop.trip_count:
        return rows
    padded = emit("Pad", rows, emit.make_vector(0, emit("Less", loop.limit, 1)), None, [0])
    return set_type(padded, get_dtype(rows), get_shape(rows))


def _hoist_invariants(op: OperatorContext, loop: CountedLoop) -> Scope:
    """Convert the body's loop-invariant operators before the loop, and return their scope."""
    body, scope = loop.body, op.scope.create_child(op.options["body_subgraph_index"])
    for slot in loop.invariant_slots:
        scope.tensors[body.inputs[slot]] = op[slot].create_alias(body.tensors[body.inputs[slot]])
    for operator_index, operator in enumerate(body.operators):
        if all(index < 0 or scope.has_tensor(index) for index in operator.inputs):
            convert_operators(scope, [operator_index])
    return scope


def _convert_to_cell(
    op: OperatorContext, loop: CountedLoop, preheader: Scope
) -> dict[int, Value] | None:
    """Emit an LSTM, GRU or RNN node and return the results by slot, or None if none matches.

    Besides its state, the loop may only output the hidden state, of every step or of the last.
    """
    emit, body = op.emit, loop.body
    if len(loop.row_reads) != 1:
        return None
    ((x, sequence_slot),) = loop.row_reads.items()
    reshape_inputs = {o.outputs[0]: o.inputs[0] for o in body.operators if o.type == "RESHAPE"}
    outputs = {s: body.outputs[s] for s in loop.state_slots if body.outputs[s] in reshape_inputs}
    outputs |= loop.row_writes
    state_slots = [slot for slot in loop.state_slots if slot not in outputs]
    is_float32 = all(op[slot].info.dtype == np.float32 for slot in (sequence_slot, *state_slots))
    if len(state_slots) not in (1, 2) or not is_float32:
        return None
    match op[sequence_slot].shape, *{op[slot].shape for slot in state_slots}:
        case (_, int(batch), int(input_size)), (row_count, int(hidden_size)) if row_count == batch:
            row_shape = (1, batch, hidden_size)
        case _:
            return None
    if any(
        body.tensors[index].shape_signature != row_shape or op[slot].shape[1:] != row_shape[1:]
        for slot, index in outputs.items()
    ):
        return None
    for slots in permutations(state_slots):
        states = [(body.inputs[slot], body.outputs[slot]) for slot in slots]
        if any(reshape_inputs.get(index) != states[0][1] for index in outputs.values()):
            continue
        if cell := match_cell(preheader, x, states, input_size, hidden_size):
            sequence = _gather_rows(emit, loop, op.get_raw(sequence_slot))
            initial_state = [op.get_raw(slot) for slot in slots]
            *final_state, hidden_states = emit_recurrent_node(emit, cell, sequence, initial_state)
            results = dict.fromkeys(outputs, emit.reshape(final_state[0], row_shape))
            results |= dict.fromkeys(loop.row_writes, hidden_states)
            return results | dict(zip(slots, final_state, strict=True))
    return None


def _convert_to_scan(
    op: OperatorContext, loop: CountedLoop, preheader: Scope
) -> dict[int, Value] | None:
    """Emit a Scan and return the results by slot, or None if the loop needs a general Loop."""
    emit, body, state_slots = op.emit, loop.body, loop.state_slots
    sequences = {i: _gather_rows(emit, loop, op.get_raw(s)) for i, s in loop.row_reads.items()}
    sequences |= _hoist_input_projections(loop, preheader, sequences)
    outputs = [*(body.outputs[slot] for slot in state_slots), *loop.row_writes.values()]
    available, live_tensors, live_operators = {*sequences, *preheader.tensors}, set(outputs), []
    for operator_index, operator in reversed(list(enumerate(body.operators))):
        if live_tensors.intersection(operator.outputs) - available:
            live_tensors.update(operator.inputs)
            live_operators.append(operator_index)
    if any(body.inputs[slot] in live_tensors for slot in loop.row_writes):
        return None  # The body reads a buffer that it writes.
    sequences = {index: value for index, value in sequences.items() if index in live_tensors}
    for slot in loop.counter_slots:
        if body.inputs[slot] in live_tensors:
            iterations = _gather_rows(emit, loop, None)
            sequences[body.inputs[slot]] = emit.cast(iterations, op[slot].info.dtype)
    if not sequences:
        return None

    def emit_step(emit: Emitter, rows: list[Value], state: list[Value]) -> list[Value]:
        scope = op.scope.create_child(preheader.subgraph_index, emit)
        scope.tensors = {i: t.create_alias(t.info) for i, t in preheader.tensors.items()}
        inputs = [*sequences, *(body.inputs[slot] for slot in state_slots)]
        for index, value in zip(inputs, [*rows, *state], strict=True):
            scope.tensors[index] = Tensor.from_value(body.tensors[index], value)
        convert_operators(scope, reversed(live_operators))
        results = [scope.get_tensor(index).get_value(emit) for index in outputs]
        expected_shapes = [get_shape(value) for value in state]
        expected_shapes += [(1, *op[slot].shape[1:]) for slot in loop.row_writes]
        is_dynamic = any(shape is None or None in shape for shape in expected_shapes)
        if is_dynamic or list(map(get_shape, results)) != expected_shapes:
            raise _NotScannableError
        return results

    initial_state = [op.get_raw(slot) for slot in state_slots]
    try:
        results = emit_scan(emit, emit_step, list(sequences.values()), initial_state)
    except _NotScannableError:
        return None
    state_count = len(state_slots)
    results[state_count:] = [emit("Squeeze", value, [1]) for value in results[state_count:]]
    return dict(zip([*state_slots, *loop.row_writes], results, strict=True))


def _hoist_input_projections(
    loop: CountedLoop, preheader: Scope, sequences: dict[int, Value]
) -> dict[int, Value]:
    """Compute each FULLY_CONNECTED of a sequence row for all steps at once, before the loop."""
    emit, tensors, projections = preheader.emit, loop.body.tensors, {}
    for operator_index, operator in enumerate(loop.body.operators):
        if operator.type != "FULLY_CONNECTED" or operator.inputs[0] not in sequences:
            continue
        (x, *weights), output = operator.inputs, operator.outputs[0]
        match get_shape(sequences[x]), tensors[output].shape_signature:
            case (_, int(batch), int(input_size)), (row_count, int(width)) if row_count == batch:
                if all(index < 0 or preheader.has_tensor(index) for index in weights):
                    rows = emit.reshape(sequences[x], [-1, input_size])
                    preheader.tensors[x] = Tensor.from_value(tensors[x], rows)
                    convert_operators(preheader, [operator_index])
                    del preheader.tensors[x]
                    products = preheader.tensors.pop(output).get_value(emit)
                    projections[output] = emit.reshape(products, [-1, batch, width])
    return projections
