"""RNN, GRU, LSTM and Scan, unrolled. An RNN multiplies the inputs of all steps at once."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from hal.codegen.builder import Builder
from hal.codegen.expressions import Formula, Opcode, clip, copy_value
from hal.codegen.ops.elementwise import cast_tensor, get_formula
from hal.codegen.ops.linear import compute_matmul
from hal.codegen.ops.movement import concatenate
from hal.codegen.ops.node import Node, register_lowering
from hal.codegen.symbolic import require_static
from hal.codegen.views import View
from hal.ops.sizes import Size
from hal.plugin import DeclineError, get_schema

_MAX_UNROLLED_STEPS = 2048
_ACTIVATIONS = {"RNN": ["Tanh"], "GRU": ["Sigmoid", "Tanh"], "LSTM": ["Sigmoid", "Tanh", "Tanh"]}


class _Cell:
    """One direction. `run_step` maps the projected input and the state to the next state."""

    def __init__(
        self, builder: Builder, node: Node, direction: int, activations: list[Formula]
    ) -> None:
        self._builder, self._node, self._activations = builder, node, activations
        self._input_weights, self._recurrent_weights = (
            view.select_index(0, direction).select_axes((1, 0)) for view in node.inputs[1:3]
        )
        self.hidden_size, width = self._recurrent_weights.shape
        biases, peepholes = node.get_input(3), node.get_input(7)
        biases = (
            biases.select_index(0, direction) if biases else View.from_scalar(0).expand([2 * width])
        )
        self._input_bias = biases.slice(0, 0, width)
        self._recurrent_bias = biases.slice(0, width, width)
        self._peepholes = peepholes and peepholes.select_index(0, direction)
        step_functions: dict[str, Callable[..., list[View]]] = {
            "RNN": self._run_rnn_step,
            "GRU": self._run_gru_step,
            "LSTM": self._run_lstm_step,
        }
        self.run_step = step_functions[node.type]

    def project_inputs(self, x: View) -> View:
        """Multiply all steps' inputs. An LSTM adds its bias later, to round as WebNN expects."""
        product = compute_matmul(self._builder, x, self._input_weights)
        if self._node.type == "LSTM":
            return product
        return self._builder.map(Opcode.ADD, product, self._input_bias)

    def _slice_gates(self, view: View, index: int, count: int = 1) -> View:
        return view.slice(-1, index * self.hidden_size, count * self.hidden_size)

    def _project_state(self, hidden: View, index: int, count: int) -> View:
        weights = self._slice_gates(self._recurrent_weights, index, count)
        bias = self._slice_gates(self._recurrent_bias, index, count)
        return self._builder.map(Opcode.ADD, compute_matmul(self._builder, hidden, weights), bias)

    def _activate(self, activation_index: int, formula: Formula, *operands: View) -> View:
        total = self._builder.map(formula, *operands)
        if limit := self._node.attrs.get("clip"):
            total = self._builder.map(lambda x, c: clip(x, -c, c), total, View.from_scalar(limit))
        return self._builder.map(self._activations[activation_index], total)

    def _run_rnn_step(self, x: View, hidden: View) -> list[View]:
        return [self._activate(0, Opcode.ADD, x, self._project_state(hidden, 0, 1))]

    def _run_gru_step(self, x: View, hidden: View) -> list[View]:
        builder, state = self._builder, self._project_state(hidden, 0, 2)
        gates = self._activate(0, Opcode.ADD, self._slice_gates(x, 0, 2), state)
        update, reset = self._slice_gates(gates, 0), self._slice_gates(gates, 1)
        if self._node.attrs["linear_before_reset"]:
            state = builder.map(Opcode.MULTIPLY, self._project_state(hidden, 2, 1), reset)
        else:
            state = self._project_state(builder.map(Opcode.MULTIPLY, reset, hidden), 2, 1)
        candidate = self._activate(1, Opcode.ADD, self._slice_gates(x, 2), state)
        return [builder.map(lambda z, new, old: (1 - z) * new + z * old, update, candidate, hidden)]

    def _run_lstm_step(self, x: View, hidden: View, cell: View) -> list[View]:
        builder = self._builder
        state = compute_matmul(builder, hidden, self._recurrent_weights)
        terms = x, state, self._input_bias, self._recurrent_bias
        gates = builder.map(lambda a, b, c, d: (a + b) + (c + d), *terms)

        def compute_gate(index: int, cell: View) -> View:
            gate = self._slice_gates(gates, index)
            if self._peepholes is None:
                return self._activate(0, copy_value, gate)
            peephole = self._slice_gates(self._peepholes, index)
            return self._activate(0, lambda g, p, c: g + p * c, gate, peephole, cell)

        input_gate = compute_gate(0, cell)
        if self._node.attrs["input_forget"]:
            forget_gate = builder.map(lambda i: 1 - i, input_gate)
        else:
            forget_gate = compute_gate(2, cell)
        candidate = self._activate(1, copy_value, self._slice_gates(gates, 3))
        cell = builder.map(
            lambda f, c, i, g: f * c + i * g, forget_gate, cell, input_gate, candidate
        )
        output_gate, activated = compute_gate(1, cell), builder.map(self._activations[2], cell)
        return [builder.map(Opcode.MULTIPLY, output_gate, activated), cell]


def _iterate_activations(node: Node, direction_count: int) -> Iterator[Formula]:
    """An activation that has an alpha or a beta consumes the next one of the node's list."""
    queues = {name: list(node.attrs.get(f"activation_{name}") or ()) for name in ("alpha", "beta")}
    for name in node.attrs.get("activations") or _ACTIVATIONS[node.type] * direction_count:
        schema = get_schema("", name, node.opset)
        if schema is None:
            raise DeclineError(f"the activation {name} is not supported")
        attrs = {
            key: queues[key].pop(0) if queues.get(key) else attribute.default_value.f
            for key, attribute in schema.attributes.items()
        }
        yield get_formula(name, attrs, node.x.dtype)


@register_lowering(*_ACTIVATIONS)
def _lower_recurrent(builder: Builder, node: Node) -> list[View]:
    time_axis = node.attrs.get("layout", 0)
    (direction_count,) = require_static(node.inputs[1].shape[:1], "the number of directions")
    x = node.x.move_axis(time_axis, 0)
    step_count, batch_size = _check_step_count(x.shape[0]), x.shape[1]
    if set(node.get_constant("sequence_lens", 4, [step_count])) != {step_count}:
        raise DeclineError("all sequences must have the full length")
    activations, sequences, final_states = _iterate_activations(node, direction_count), [], []
    for direction in range(direction_count):
        cell = _Cell(builder, node, direction, [next(activations) for _ in _ACTIVATIONS[node.type]])
        projected = cell.project_inputs(x)
        zeros = View.from_scalar(0).expand((batch_size, cell.hidden_size))
        state = [
            view.select_index(time_axis, direction) if view else zeros
            for view in map(node.get_input, (5, 6) if node.type == "LSTM" else (5,))
        ]
        stride, hidden_states = -1 if direction or node.attrs["direction"] == "reverse" else 1, []
        for step in range(step_count)[::stride]:
            state = cell.run_step(projected.select_index(0, step), *state)
            hidden_states.append(state[0])
        sequences.append(_stack(builder, hidden_states[::stride], 0))
        final_states.append(state)
    results = [_stack(builder, sequences, 1).move_axis(2, 0 if time_axis else 2)]
    results += (_stack(builder, states, time_axis) for states in zip(*final_states, strict=True))
    return [cast_tensor(builder, result, x.dtype) for result in results]


@register_lowering("Scan")
def _lower_scan(builder: Builder, node: Node) -> list[View]:
    body, state_count = node.attrs["body"], len(node.inputs) - node.attrs["num_scan_inputs"]
    if any(inner.op_type in ("Scan", *_ACTIVATIONS) for inner in body):
        raise DeclineError("nested loops are not unrolled")
    for view in node.inputs:
        require_static(view.shape, "the shape of an input of Scan")

    def zip_with_layout(side: str, items: Sequence[Any]) -> Iterator[tuple[Any, int, int]]:
        """Yield each item with its scan axis, and whether it is reversed."""
        attributes = (node.attrs.get(f"scan_{side}_{name}") for name in ("axes", "directions"))
        axes, directions = (values or [0] * len(items) for values in attributes)
        return zip(items, axes, directions, strict=True)

    state, sources = (
        node.inputs[:state_count],
        [*zip_with_layout("input", node.inputs[state_count:])],
    )
    step_count, step_outputs = _check_step_count(sources[0][0].shape[sources[0][1]]), []
    for step in range(step_count):
        slices = (
            x.select_index(axis, step_count - 1 - step if is_reversed else step)
            for x, axis, is_reversed in sources
        )
        results = node.lower_subgraph(body, [*state, *slices])
        state = results[:state_count]
        step_outputs.append(results[state_count:])
    return state + [
        _stack(builder, views[:: -1 if is_reversed else 1], 0).move_axis(0, axis)
        for views, axis, is_reversed in zip_with_layout(
            "output", [*zip(*step_outputs, strict=True)]
        )
    ]


def _check_step_count(size: Size) -> int:
    (count,) = require_static([size], "the number of steps to unroll")
    if not 0 < count <= _MAX_UNROLLED_STEPS:
        raise DeclineError(f"1 to {_MAX_UNROLLED_STEPS:,} steps can be unrolled, not {count:,}")
    return count


def _stack(builder: Builder, views: Sequence[View], axis: int) -> View:
    return concatenate(builder, [view.insert_axis(axis) for view in views], axis)
