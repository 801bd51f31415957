"""GRU and LSTM layers, and their single steps."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
import onnx_ir as ir

from hal.webnn.arguments import LONG_MAX, Shape, check_enum, parse_integer, parse_list
from hal.webnn.datatypes import FLOAT_TYPES, validate_shape
from hal.webnn.emitter import NodeInput
from hal.webnn.errors import ValidationError
from hal.webnn.operand import MLOperand
from hal.webnn.operators.base import BuilderBase, define_operator
from hal.webnn.operators.recurrent_cell import RecurrentCell
from hal.webnn.operators.specs import OperandSpec, check_shapes

MLGruWeightLayout = Literal["zrn", "rzn"]
MLLstmWeightLayout = Literal["iofg", "ifgo"]
MLRecurrentNetworkActivation = Literal["relu", "sigmoid", "tanh"]
MLRecurrentNetworkDirection = Literal["forward", "backward", "both"]

ActivationNames = Sequence[MLRecurrentNetworkActivation]


def _create_operand_specs(
    rank: int, *states: str, has_peephole: bool = False
) -> dict[str, OperandSpec]:
    """Return the operand specs of a layer (`rank` 3) or a cell (`rank` 2) with these `states`."""
    vectors = ["bias", "recurrent_bias"] + ["peephole_weight"] * has_peephole
    return (
        {"input": OperandSpec(FLOAT_TYPES, rank)}
        | dict.fromkeys(("weight", "recurrent_weight", *states), OperandSpec("input", rank))
        | dict.fromkeys(vectors, OperandSpec("input", rank - 1))
    )


def _parse_direction(input: MLOperand, steps: int, direction: str) -> Shape:
    """Validate a layer's `steps` and `direction`, and return the shape (direction count,)."""
    check_enum("direction", direction, MLRecurrentNetworkDirection)
    if parse_integer("steps", steps, 1) != input.shape[0]:
        raise ValidationError(f"steps is {steps}, but the input has {input.shape[0]} steps")
    return (2 if direction == "both" else 1,)


def _resolve_states(
    cell: RecurrentCell, input: MLOperand, leading_shape: Shape, **states: MLOperand | None
) -> tuple[Shape, list[NodeInput]]:
    """Return the state shape, and the validated `states`, which default to zeros."""
    shape = validate_shape((*leading_shape, input.shape[-2], cell.hidden_size), "the state shape")
    if leading_shape:  # a layer computes the state of every step, with or without `return_sequence`
        validate_shape((input.shape[0], *shape), "the output sequence shape")
    check_shapes(**{name: (state, shape) for name, state in states.items()})
    return shape, [state or np.zeros(shape, input.data_type) for state in states.values()]


class RecurrentOperators(BuilderBase):
    def _create_cell(
        self,
        input: MLOperand,
        leading_shape: Shape,
        hidden_size: int,
        layout: str,
        activations: ActivationNames,
        weights: tuple[MLOperand, MLOperand],
        biases: tuple[MLOperand | None, MLOperand | None],
        peephole_weight: MLOperand | None = None,
    ) -> RecurrentCell:
        gate_count = len(layout)
        hidden_size = parse_integer("hidden_size", hidden_size, 1, LONG_MAX // (2 * gate_count))
        bias_shape = (*leading_shape, gate_count * hidden_size)
        check_shapes(
            weight=(weights[0], (*bias_shape, input.shape[-1])),
            recurrent_weight=(weights[1], (*bias_shape, hidden_size)),
            bias=(biases[0], bias_shape),
            recurrent_bias=(biases[1], bias_shape),
            peephole_weight=(peephole_weight, (*leading_shape, 3 * hidden_size)),
        )
        for name in parse_list("activations", activations, gate_count - 1):
            check_enum("activation", name, MLRecurrentNetworkActivation)
        op_types = [name.capitalize() for name in activations]
        bias, recurrent_bias = (
            operand or np.zeros(bias_shape, input.data_type) for operand in biases
        )
        parameters = *weights, bias, recurrent_bias, peephole_weight
        return RecurrentCell(
            self._emitter, input.data_type, hidden_size, layout, op_types, *parameters
        )

    def _create_layer_results(
        self, values: list[ir.Value], input: MLOperand, state_shape: Shape, return_sequence: bool
    ) -> list[MLOperand]:
        results = [self._create_result(value, input, state_shape) for value in values[:-1]]
        if return_sequence:
            results.append(self._create_result(values[-1], input, (input.shape[0], *state_shape)))
        return results

    @define_operator(**_create_operand_specs(3, "initial_hidden_state"))
    def gru(
        self,
        input: MLOperand,
        weight: MLOperand,
        recurrent_weight: MLOperand,
        steps: int,
        hidden_size: int,
        *,
        bias: MLOperand | None = None,
        recurrent_bias: MLOperand | None = None,
        initial_hidden_state: MLOperand | None = None,
        reset_after: bool = True,
        return_sequence: bool = False,
        direction: MLRecurrentNetworkDirection = "forward",
        layout: MLGruWeightLayout = "zrn",
        activations: ActivationNames = ("sigmoid", "tanh"),
        label: str = "",
    ) -> list[MLOperand]:
        """Run a GRU over an input of shape [steps, batch, features].

        Returns the final hidden state, [directions, batch, hidden_size], and with `return_sequence`
        also that of every step. `weight` has shape [directions, 3 * hidden_size, features].
        """
        check_enum("layout", layout, MLGruWeightLayout)
        leading_shape = _parse_direction(input, steps, direction)
        weights, biases = (weight, recurrent_weight), (bias, recurrent_bias)
        cell = self._create_cell(
            input, leading_shape, hidden_size, layout, activations, weights, biases
        )
        shape, states = _resolve_states(
            cell, input, leading_shape, initial_hidden_state=initial_hidden_state
        )
        values = cell.emit_layer(
            "GRU", input, states, direction, linear_before_reset=int(bool(reset_after))
        )
        return self._create_layer_results(values, input, shape, return_sequence)

    @define_operator(**_create_operand_specs(2, "hidden_state"))
    def gru_cell(
        self,
        input: MLOperand,
        weight: MLOperand,
        recurrent_weight: MLOperand,
        hidden_state: MLOperand,
        hidden_size: int,
        *,
        bias: MLOperand | None = None,
        recurrent_bias: MLOperand | None = None,
        reset_after: bool = True,
        layout: MLGruWeightLayout = "zrn",
        activations: ActivationNames = ("sigmoid", "tanh"),
        label: str = "",
    ) -> MLOperand:
        """Run one GRU step on an input of [batch, features], and return the next hidden state."""
        check_enum("layout", layout, MLGruWeightLayout)
        weights, biases = (weight, recurrent_weight), (bias, recurrent_bias)
        cell = self._create_cell(input, (), hidden_size, layout, activations, weights, biases)
        shape, _ = _resolve_states(cell, input, (), hidden_state=hidden_state)
        return self._create_result(
            cell.emit_gru_step(input, hidden_state, reset_after), input, shape
        )

    @define_operator(
        **_create_operand_specs(3, "initial_hidden_state", "initial_cell_state", has_peephole=True)
    )
    def lstm(
        self,
        input: MLOperand,
        weight: MLOperand,
        recurrent_weight: MLOperand,
        steps: int,
        hidden_size: int,
        *,
        bias: MLOperand | None = None,
        recurrent_bias: MLOperand | None = None,
        peephole_weight: MLOperand | None = None,
        initial_hidden_state: MLOperand | None = None,
        initial_cell_state: MLOperand | None = None,
        return_sequence: bool = False,
        direction: MLRecurrentNetworkDirection = "forward",
        layout: MLLstmWeightLayout = "iofg",
        activations: ActivationNames = ("sigmoid", "tanh", "tanh"),
        label: str = "",
    ) -> list[MLOperand]:
        """Run an LSTM over an input of shape [steps, batch, features].

        Returns the final hidden and cell states, [directions, batch, hidden_size], and with
        `return_sequence` also the hidden state of every step. `weight` has shape
        [directions, 4 * hidden_size, features]. Peepholes are in the order input, output, forget.
        """
        check_enum("layout", layout, MLLstmWeightLayout)
        leading_shape = _parse_direction(input, steps, direction)
        parameters = (weight, recurrent_weight), (bias, recurrent_bias), peephole_weight
        cell = self._create_cell(
            input, leading_shape, hidden_size, layout, activations, *parameters
        )
        shape, states = _resolve_states(
            cell,
            input,
            leading_shape,
            initial_hidden_state=initial_hidden_state,
            initial_cell_state=initial_cell_state,
        )
        if peephole_weight is None:
            values = cell.emit_layer("LSTM", input, states, direction)
        else:
            values = cell.emit_unrolled_lstm(input, states, direction, steps)
        return self._create_layer_results(values, input, shape, return_sequence)

    @define_operator(**_create_operand_specs(2, "hidden_state", "cell_state", has_peephole=True))
    def lstm_cell(
        self,
        input: MLOperand,
        weight: MLOperand,
        recurrent_weight: MLOperand,
        hidden_state: MLOperand,
        cell_state: MLOperand,
        hidden_size: int,
        *,
        bias: MLOperand | None = None,
        recurrent_bias: MLOperand | None = None,
        peephole_weight: MLOperand | None = None,
        layout: MLLstmWeightLayout = "iofg",
        activations: ActivationNames = ("sigmoid", "tanh", "tanh"),
        label: str = "",
    ) -> list[MLOperand]:
        """Run one LSTM step on [batch, features], and return the next hidden and cell states."""
        check_enum("layout", layout, MLLstmWeightLayout)
        parameters = (weight, recurrent_weight), (bias, recurrent_bias), peephole_weight
        cell = self._create_cell(input, (), hidden_size, layout, activations, *parameters)
        shape, states = _resolve_states(
            cell, input, (), hidden_state=hidden_state, cell_state=cell_state
        )
        return [
            self._create_result(value, input, shape)
            for value in cell.emit_lstm_step(input, *states)
        ]
