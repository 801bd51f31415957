"""Fused recurrent layers, which keep their state in variable tensors.

A layer becomes an ONNX LSTM where that is equivalent, and otherwise a Scan over its time steps.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from onnx_ir import Value

from hal.errors import DeclineError
from hal.formats.tflite.context import (
    TANH,
    OperatorContext,
    add_plan_note,
    apply_activation,
    register_converter,
)
from hal.formats.tflite.emitter import SLICE_END, Emitter, create_constant, get_shape
from hal.formats.tflite.hybrid import dequantize_weights, emit_dynamic_quantization
from hal.formats.tflite.ops.cells import RecurrentCell
from hal.formats.tflite.ops.sequence_loops import emit_recurrent_node, emit_scan
from hal.formats.tflite.tensors import Tensor, emit_dequantize, emit_quantize
from hal.graph.value_info import get_constant

CellStep = Callable[[Emitter, Value, list[Value]], list[Value]]
"""Maps (emitter, the step's input, state) to the next state, whose first value is the output."""

# The offset of each group of LSTM inputs from the first weight of a direction.
_INPUT_WEIGHTS, _RECURRENT_WEIGHTS, _PEEPHOLES, _BIASES, _PROJECTION = 0, 4, 8, 11, 15
_INPUT_GATE, _FORGET_GATE, _CELL_GATE, _OUTPUT_GATE = range(4)
_ONNX_GATE_ORDER = (_INPUT_GATE, _OUTPUT_GATE, _FORGET_GATE, _CELL_GATE)


def _scan_cell(
    emit: Emitter, step: CellStep, sequence: Value, state: list[Value], reverse: bool
) -> list[Value]:
    """Apply `step` along axis 0. Return the final state, then the stacked outputs."""
    if (get_shape(sequence) or (None,))[0] == 1:
        state = step(emit, emit("Squeeze", sequence, [0]), state)
        return [*state, emit("Unsqueeze", state[0], [0])]

    def emit_body(emit: Emitter, rows: list[Value], state: list[Value]) -> list[Value]:
        next_state = step(emit, rows[0], state)
        return [*next_state, next_state[0]]

    return emit_scan(emit, emit_body, [sequence], state, reverse)


def _stack_weights(op: OperatorContext, indices: Iterable[int], transpose: bool = False) -> Value:
    """Concatenate the inputs at `indices` along axis 0 as float32, skipping omitted ones."""
    emit, perm = op.emit, (1, 0) if transpose else ()
    tensors = {index: tensor for index in indices if (tensor := op.get_optional(index))}
    arrays = [array for tensor in tensors.values() if (array := tensor.constant) is not None]
    if len(arrays) < len(tensors):
        return emit.transpose(emit("Concat", *map(op.get_float32, tensors), axis=0), perm)
    emit.state.memory_budget.consume(4 * sum(array.size for array in arrays))
    quants = [t.quant for t in tensors.values() if t.quant and t.quant.axis in (None, 0)]
    is_hybrid = op[0].quant is None and len(quants) == len(arrays)
    if is_hybrid and all(array.dtype == np.int8 and array.ndim == 2 for array in arrays):
        row_scales = [
            np.broadcast_to(q.scales, len(a)) for q, a in zip(quants, arrays, strict=True)
        ]
        integers, scales = np.concatenate(arrays), np.concatenate(row_scales)
        if transpose:
            return dequantize_weights(emit, create_constant(integers.T), scales)
        return dequantize_weights(emit, create_constant(integers), scales[:, None])
    floats = [np.asarray(get_constant(op.get_float32(index))) for index in tensors]
    return emit.transpose(create_constant(np.concatenate(floats)), perm)


def _quantize_if_hybrid(op: OperatorContext, emit: Emitter, value: Value) -> Value:
    """Dynamically quantize the left operand of a product with the weights of a hybrid layer."""
    if op[2].quant is None or op[0].quant is not None:
        return value
    return emit_dynamic_quantization(emit, value, op.options["asymmetric_quantize_inputs"], [-1])


def _load_state(op: OperatorContext, index: int, width: Value) -> Value:
    return op.emit.reshape(op.get_real(index), op.emit.make_vector(-1, width))


def _store_state(op: OperatorContext, index: int, value: Value) -> None:
    """Assign `value` to the variable tensor that is input `index`."""
    emit, info = op.emit, op[index].info
    if not info.is_variable:
        raise DeclineError(f"its state {info.name!r} is not a variable tensor")
    value = emit.reshape(value, emit.get_dims(op.get_raw(index)))
    value = emit_quantize(emit, value, info) if op[index].quant else value
    op.scope.variables.assign_variable(info, Tensor.from_value(info, value))


def _get_time_major_input(op: OperatorContext, index: int = 0) -> Value:
    if "SEQUENCE" not in op.type:
        return op.emit("Unsqueeze", op.get_real(index), [0])
    if op[index].rank != 3:
        raise ValueError(f"input {index} has rank {op[index].rank}, expected 3")
    return _transpose_if_batch_major(op, op.get_real(index))


def _transpose_if_batch_major(op: OperatorContext, value: Value) -> Value:
    return value if op.options["time_major"] else op.emit.transpose(value, (1, 0, 2))


def _set_layer_outputs(op: OperatorContext, outputs: Sequence[Value]) -> None:
    """Set the operator's outputs from the time-major output of each direction."""
    if op[0].quant:
        add_plan_note(outputs[0], "its integer arithmetic is emulated in float")
    if op.options["merge_outputs"]:
        outputs = [op.emit("Concat", *outputs, axis=2)]
    for index, value in enumerate(outputs):
        if "SEQUENCE" in op.type:
            op.set_output(_transpose_if_batch_major(op, value), index=index)
        else:
            op.set_output(op.emit("Squeeze", value, [0]), index=index)


@dataclass
class _LstmDirection:
    """One direction of an LSTM. The integer fields are indices into the operator's inputs."""

    op: OperatorContext
    weights_index: int
    state_index: int
    """The hidden state. The cell state follows it."""
    layer_norm_index: int | None = None

    def convert_sequence(self, sequence: Value, reverse: bool = False) -> Value:
        """Emit the layer for a time-major `sequence`, store its state and return its output."""
        op, emit = self.op, self.op.emit
        weights, recurrent, biases = map(
            self._get_indices, (_INPUT_WEIGHTS, _RECURRENT_WEIGHTS, _BIASES)
        )
        if not all(map(op.get_optional, (*weights[1:], *recurrent[1:], *biases[1:]))):
            raise ValueError("a weight or bias of the forget, cell or output gate is missing")
        matrix = op.get_raw(recurrent[_OUTPUT_GATE])
        cell_count, hidden_size = emit.get_dims(matrix, 0, 1), emit.get_dims(matrix, 1)
        state = [
            _load_state(op, self.state_index, hidden_size),
            _load_state(op, self.state_index + 1, cell_count),
        ]
        norms = self._load_inputs((self.layer_norm_index or len(op.inputs)) - self.weights_index)
        if norms[_OUTPUT_GATE] is None and (cell := self._match_onnx_cell()):
            *state, outputs = emit_recurrent_node(emit, cell, sequence, state, reverse)
        else:
            x = _quantize_if_hybrid(op, emit, sequence)
            projections = emit("MatMul", x, _stack_weights(op, weights, transpose=True))
            if norms[_OUTPUT_GATE] is None:  # Otherwise layer normalization adds the bias.
                projections = emit("Add", projections, _stack_weights(op, biases))
            step = self._create_step(_stack_weights(op, recurrent), norms)
            *state, outputs = _scan_cell(emit, step, projections, state, reverse)
        _store_state(op, self.state_index, state[0])
        _store_state(op, self.state_index + 1, state[1])
        return outputs

    def _get_indices(self, offset: int, count: int = 4) -> range:
        """Return the input indices of a group, which by default has one tensor per gate."""
        return range(self.weights_index + offset, self.weights_index + offset + count)

    def _load_inputs(self, offset: int, count: int = 4) -> list[Value | None]:
        """Return a group of inputs as float32, with None for each omitted one."""
        op, indices = self.op, self._get_indices(offset, count)
        return [op.get_float32(index) if op.get_optional(index) else None for index in indices]

    def _match_onnx_cell(self) -> RecurrentCell | None:
        """Return the parameters of an equivalent ONNX LSTM, or None if there is none."""
        op = self.op
        unsupported = (*self._get_indices(_PEEPHOLES, 3), *self._get_indices(_PROJECTION, 1))
        if any(map(op.get_optional, unsupported)) or not op.get_optional(self.weights_index):
            return None
        if op[2].quant or self._cell_clip or op.options["fused_activation_function"] != TANH:
            return None
        weights, recurrent, biases = (
            get_constant(_stack_weights(op, (indices[gate] for gate in _ONNX_GATE_ORDER)))
            for indices in map(self._get_indices, (_INPUT_WEIGHTS, _RECURRENT_WEIGHTS, _BIASES))
        )
        if weights is None or recurrent is None or biases is None:
            return None
        return RecurrentCell("LSTM", weights, recurrent, np.pad(biases, (0, biases.size)))

    @property
    def _cell_clip(self) -> float:
        """The bound on the cell state, from `cell_clip` or its int16 range. 0 means unbounded."""
        quant = self.op[self.state_index + 1].quant
        limits = [self.op.options["cell_clip"], float(quant.scales[0]) * 32767 if quant else 0]
        return float(min((limit for limit in limits if limit > 0), default=0))

    def _create_step(self, recurrent_weights: Value, norms: list[Value | None]) -> CellStep:
        op, hidden = self.op, self.op[self.state_index]
        activation, biases = op.options["fused_activation_function"], self._load_inputs(_BIASES)
        peepholes = self._load_inputs(_PEEPHOLES, 3)
        peepholes.insert(_CELL_GATE, None)
        projection, projection_bias = self._load_inputs(_PROJECTION, 2)
        gates = [g for g, i in enumerate(self._get_indices(_INPUT_WEIGHTS)) if op.get_optional(i)]

        def emit_step(emit: Emitter, x: Value, state: list[Value]) -> list[Value]:
            h, cell = _quantize_if_hybrid(op, emit, state[0]), state[1]
            total = emit("Gemm", h, recurrent_weights, x, transB=1)
            splits = emit.add_typed("Split", len(gates), total, axis=1, num_outputs=len(gates))
            gate_sums = dict(zip(gates, splits, strict=True))

            def emit_gate_input(gate: int, cell: Value) -> Value:
                value = gate_sums[gate]
                if peepholes[gate] is not None:
                    value = emit("Add", value, emit("Mul", cell, peepholes[gate]))
                if norms[gate] is None:
                    return value
                return emit("LayerNormalization", value, norms[gate], biases[gate], epsilon=1e-8)

            forget_gate = emit("Sigmoid", emit_gate_input(_FORGET_GATE, cell))
            if _INPUT_GATE in gates:
                input_gate = emit("Sigmoid", emit_gate_input(_INPUT_GATE, cell))
            else:  # The input and forget gates are coupled.
                input_gate = emit("Sub", np.array(1, np.float32), forget_gate)
            candidate = apply_activation(emit, emit_gate_input(_CELL_GATE, cell), activation)
            update = emit("Mul", input_gate, candidate)
            cell = emit("Add", emit("Mul", forget_gate, cell), update)
            if limit := self._cell_clip:
                cell = emit("Clip", cell, -limit, limit)
            output_gate = emit("Sigmoid", emit_gate_input(_OUTPUT_GATE, cell))
            output = emit("Mul", output_gate, apply_activation(emit, cell, activation))
            if projection is not None:
                output = _quantize_if_hybrid(op, emit, output)
                output = emit("Gemm", output, projection, projection_bias, transB=1)
                if (limit := op.options["proj_clip"]) > 0:
                    output = emit("Clip", output, -limit, limit)
            if quant := hidden.quant:
                output = emit_dequantize(emit, emit_quantize(emit, output, hidden.info), quant)
            return [output, cell]

        return emit_step


@register_converter("LSTM", "UNIDIRECTIONAL_SEQUENCE_LSTM")
def _convert_lstm(op: OperatorContext) -> None:
    if op.options["kernel_type"]:
        raise DeclineError("kernel_type BASIC is not supported")
    if op.options["diagonal_recurrent_tensors"]:
        raise DeclineError("diagonal_recurrent_tensors is not supported")
    direction = _LstmDirection(op, weights_index=1, state_index=18, layer_norm_index=20)
    _set_layer_outputs(op, [direction.convert_sequence(_get_time_major_input(op))])


def _get_backward_input(op: OperatorContext, aux_index: int, aux_weights_index: int) -> Value:
    """Return the backward direction's input: the auxiliary input if it has no weights, else 0."""
    if op.get_optional(aux_weights_index) and 0 not in op[aux_weights_index].shape:
        raise DeclineError("auxiliary input weights are not supported")
    aux_input = op.get_optional(aux_index)
    return _get_time_major_input(op, aux_index if aux_input and 0 not in aux_input.shape else 0)


@register_converter("BIDIRECTIONAL_SEQUENCE_LSTM")
def _convert_bidirectional_lstm(op: OperatorContext) -> None:
    forward = _LstmDirection(op, weights_index=1, state_index=35)
    backward = _LstmDirection(op, weights_index=18, state_index=37)
    outputs = [
        forward.convert_sequence(_get_time_major_input(op)),
        backward.convert_sequence(_get_backward_input(op, 39, 41), reverse=True),
    ]
    _set_layer_outputs(op, outputs)


def _emit_rnn(op: OperatorContext, sequence: Value, start: int, reverse: bool = False) -> Value:
    """Emit one direction. Weights, recurrent weights, bias and state are the inputs at `start`."""
    emit, state_index = op.emit, start + 3
    weights = _stack_weights(op, [start], transpose=True)
    recurrent_weights, bias = _stack_weights(op, [start + 1]), op.get_float32(start + 2)

    def emit_step(emit: Emitter, x: Value, state: list[Value]) -> list[Value]:
        total = emit(
            "Gemm", _quantize_if_hybrid(op, emit, state[0]), recurrent_weights, x, transB=1
        )
        return [apply_activation(emit, total, op.options["fused_activation_function"])]

    projections = emit(
        "Add", emit("MatMul", _quantize_if_hybrid(op, emit, sequence), weights), bias
    )
    initial_state = _load_state(op, state_index, emit.get_dims(bias))
    final_state, outputs = _scan_cell(emit, emit_step, projections, [initial_state], reverse)
    _store_state(op, state_index, final_state)
    return outputs


@register_converter("RNN", "UNIDIRECTIONAL_SEQUENCE_RNN")
def _convert_rnn(op: OperatorContext) -> None:
    _set_layer_outputs(op, [_emit_rnn(op, _get_time_major_input(op), 1)])


@register_converter("BIDIRECTIONAL_SEQUENCE_RNN")
def _convert_bidirectional_rnn(op: OperatorContext) -> None:
    forward = _emit_rnn(op, _get_time_major_input(op), 1)
    backward = _emit_rnn(op, _get_backward_input(op, 9, 10), 5, reverse=True)
    _set_layer_outputs(op, [forward, backward])


@register_converter("SVDF")
def _convert_svdf(op: OperatorContext) -> None:
    """Each filter stores its most recent activations, and computes their weighted sum over time."""
    emit, rank, time_weights = op.emit, op.options["rank"], op.get_float32(2)
    if rank < 1:
        raise ValueError(f"the option rank must be positive, but is {rank}")
    x = _quantize_if_hybrid(op, emit, op.get_real(0))
    activations = emit("Unsqueeze", emit("Gemm", x, op.get_float32(1), transB=1), [2])
    if quant := op[4].quant:
        activations = emit_dequantize(emit, emit_quantize(emit, activations, op[4].info), quant)
    memory = _load_state(op, 4, emit.get_dims(time_weights))
    memory = emit("Concat", emit.slice_axis(memory, 2, 1, SLICE_END), activations, axis=2)
    _store_state(op, 4, memory)
    unit_count = emit("Div", emit.get_dims(time_weights, 0, 1), rank)
    terms = emit("Mul", memory, time_weights)
    terms = emit.reshape(terms, emit.make_vector(emit.get_dims(memory, 0, 1), unit_count, -1))
    result = emit("ReduceSum", terms, [2], keepdims=0)
    if op.get_optional(3):
        result = emit("Add", result, op.get_float32(3))
    # LiteRT's integer kernel requires the activation to be RELU, but does not apply it.
    result = result if op[0].quant else op.apply_fused_activation(result)
    _set_layer_outputs(op, [emit("Unsqueeze", result, [0])])
