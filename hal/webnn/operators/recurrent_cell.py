"""Emits recurrent layers as ONNX's GRU and LSTM nodes, and single steps as primitive nodes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import onnx_ir as ir

from hal.webnn.emitter import Emitter, NodeInput

_ONNX_LAYOUT_BY_GATE_COUNT = {3: "zrn", 4: "iofg"}
_ONNX_DIRECTIONS = {"forward": "forward", "backward": "reverse", "both": "bidirectional"}


@dataclass(frozen=True)
class RecurrentCell:
    """The validated parameters of a GRU or LSTM. A layer's have a leading direction axis."""

    emitter: Emitter
    data_type: str
    hidden_size: int
    layout: str
    """One letter for each gate, in the order of the weights."""
    activations: Sequence[str]
    """The ONNX operator types of the activation functions."""
    weight: NodeInput
    recurrent_weight: NodeInput
    bias: NodeInput
    recurrent_bias: NodeInput
    peephole_weight: NodeInput | None = None

    def emit_layer(
        self, op_type: str, x: NodeInput, states: Sequence[NodeInput], direction: str, **attrs: Any
    ) -> list[ir.Value]:
        """Emit an ONNX GRU or LSTM. Return the final states, followed by the output sequence."""
        emitter, onnx_layout = self.emitter, _ONNX_LAYOUT_BY_GATE_COUNT[len(self.layout)]
        parameters = [self.weight, self.recurrent_weight, self.bias, self.recurrent_bias]
        if self.layout != onnx_layout:
            rows = [row for gate in onnx_layout for row in self._get_gate_rows(gate)]
            parameters = [emitter.add_gather(parameter, rows, 1) for parameter in parameters]
        inputs = x, *parameters[:2], emitter.add("Concat", *parameters[2:], axis=1), None, *states
        attrs |= {
            "hidden_size": self.hidden_size,
            "direction": _ONNX_DIRECTIONS[direction],
            "activations": list(self.activations) * (2 if direction == "both" else 1),
        }
        sequence, *final_states = emitter.add_node(op_type, inputs, attrs, outputs=len(states) + 1)
        return [*final_states, sequence]

    def emit_gru_step(self, x: NodeInput, hidden: NodeInput, reset_after: bool) -> ir.Value:
        """Emit one GRU step, and return the next hidden state."""
        emit, (gate_op, candidate_op) = self.emitter.add, self.activations
        recurrent_parameters = self.recurrent_weight, self.recurrent_bias
        from_input = self._split_gates(emit("Gemm", x, self.weight, self.bias, transB=1))
        from_hidden = self._split_gates(emit("Gemm", hidden, *recurrent_parameters, transB=1))
        update, reset = (emit(gate_op, emit("Add", from_input[n], from_hidden[n])) for n in "zr")
        if reset_after:
            recurrent_term = emit("Mul", reset, from_hidden["n"])
        else:
            rows = self._get_gate_rows("n")
            weight, bias = (self.emitter.add_gather(p, rows, 0) for p in recurrent_parameters)
            recurrent_term = emit("Gemm", emit("Mul", reset, hidden), weight, bias, transB=1)
        candidate = emit(candidate_op, emit("Add", from_input["n"], recurrent_term))
        complement = emit("Sub", np.ones((), self.data_type), update)
        return emit("Add", emit("Mul", update, hidden), emit("Mul", complement, candidate))

    def emit_lstm_step(
        self, x: NodeInput, hidden: NodeInput, cell: NodeInput
    ) -> tuple[ir.Value, ir.Value]:
        """Emit one LSTM step, and return the next hidden state and cell state."""
        emit, (gate_op, candidate_op, output_op) = self.emitter.add, self.activations
        from_input = emit("Gemm", x, self.weight, transB=1)
        from_hidden = emit("Gemm", hidden, self.recurrent_weight, transB=1)
        bias = emit("Add", self.bias, self.recurrent_bias)
        # The order of these additions is the specification's, and affects rounding.
        sums = self._split_gates(emit("Add", bias, emit("Add", from_input, from_hidden)))
        if self.peephole_weight is not None:
            for name, weight in self._split_gates(self.peephole_weight, "iof").items():
                sums[name] = emit("Add", sums[name], emit("Mul", weight, cell))
        input_gate, output_gate, forget_gate = (emit(gate_op, sums[name]) for name in "iof")
        retained = emit("Mul", forget_gate, cell)
        cell = emit("Add", retained, emit("Mul", input_gate, emit(candidate_op, sums["g"])))
        return emit("Mul", output_gate, emit(output_op, cell)), cell

    def emit_unrolled_lstm(
        self, x: NodeInput, states: Sequence[NodeInput], direction: str, step_count: int
    ) -> list[ir.Value]:
        """Emit an LSTM layer as `step_count` steps, and return the same values as `emit_layer`.

        The peephole of the output gate reads the cell state before the step in WebNN, and after
        the step in ONNX, so ONNX's LSTM cannot implement a layer with peepholes.
        """
        gather, steps, results = self.emitter.add_gather, range(step_count), []
        directions = ("forward", "backward") if direction == "both" else (direction,)
        for index, name in enumerate(directions):
            selected = self._select_direction(index)
            hidden, cell = (gather(state, index, 0) for state in states)
            outputs = {}
            for step in steps if name == "forward" else reversed(steps):
                hidden, cell = selected.emit_lstm_step(gather(x, step, 0), hidden, cell)
                outputs[step] = hidden
            results.append((hidden, cell, self._stack_values([outputs[step] for step in steps], 0)))
        values_and_axes = zip(zip(*results, strict=True), (0, 0, 1), strict=True)
        return [self._stack_values(values, axis) for values, axis in values_and_axes]

    def _select_direction(self, index: int) -> Self:
        parameters: dict[str, Any] = {
            name: self.emitter.add_gather(getattr(self, name), index, 0)
            for name in ("weight", "recurrent_weight", "bias", "recurrent_bias", "peephole_weight")
        }
        return replace(self, **parameters)

    def _get_gate_rows(self, gate: str) -> range:
        start = self.layout.index(gate) * self.hidden_size
        return range(start, start + self.hidden_size)

    def _split_gates(self, value: NodeInput, layout: str = "") -> dict[str, ir.Value]:
        """Split the last axis of `value` into one value for each letter of the layout."""
        gates = layout or self.layout
        inputs = value, [self.hidden_size] * len(gates)
        outputs = self.emitter.add_node("Split", inputs, {"axis": -1}, outputs=len(gates))
        return dict(zip(gates, outputs, strict=True))

    def _stack_values(self, values: Sequence[ir.Value], axis: int) -> ir.Value:
        emit = self.emitter.add
        return emit("Concat", *(emit("Unsqueeze", value, [axis]) for value in values), axis=axis)
