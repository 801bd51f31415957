"""RNN, GRU and LSTM, with the standard's directions, sequence lengths, activations and clipping."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from hal.descriptors import Array
from hal.ops.kernels.evaluator import register_kernel

Activation = Callable[..., Any]

_ACTIVATIONS: dict[str, tuple[Activation, tuple[float, ...]]] = {
    "relu": (lambda x: np.maximum(x, 0), ()),
    "tanh": (np.tanh, ()),
    "sigmoid": (lambda x: 1 / (1 + np.exp(-x)), ()),
    "softsign": (lambda x: x / (1 + np.abs(x)), ()),
    "softplus": (lambda x: np.logaddexp(0, x), ()),
    "affine": (lambda a, b, x: a * x + b, (1.0, 0.0)),
    "scaledtanh": (lambda a, b, x: a * np.tanh(b * x), (1.0, 1.0)),
    "hardsigmoid": (lambda a, b, x: np.clip(a * x + b, 0, 1), (0.2, 0.5)),
    "leakyrelu": (lambda a, x: np.where(x < 0, a * x, x), (0.01,)),
    "thresholdedrelu": (lambda a, x: np.where(x > a, x, 0), (1.0,)),
    "elu": (lambda a, x: np.where(x < 0, a * np.expm1(x), x), (1.0,)),
}
"""Each activation function, with the defaults of its alpha and beta parameters."""

Cell = Callable[..., tuple[Array, ...]]
"""Computes the next state from (direction index, activations f, input projection, recurrence
weights r, recurrence bias, *state). The one-letter names follow the standard's equations."""


def _bind_activations(names: Sequence[str], *parameters: Sequence[float]) -> Iterator[Activation]:
    """Yield the activation function for each of `names`, with its alpha and beta bound.

    Each activation that has an alpha or a beta consumes the next one from `parameters`.
    """
    iterators = [iter(values) for values in parameters]
    for name in names:
        function, defaults = _ACTIVATIONS[name.lower()]
        yield partial(function, *map(next, iterators, defaults))


def _unroll_cell(
    cell: Cell,
    default_activations: list[str],
    inputs: Sequence[Any],
    initial_states: Sequence[Array | None],
    *,
    activations: Sequence[str] = (),
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    direction: str = "forward",
    layout: int = 0,
    **_: Any,
) -> tuple[Array, ...]:
    x, w, r, bias, lengths = inputs
    x = x.swapaxes(0, 1) if layout else x
    (step_count, batch_size, _input_size), direction_count = x.shape, len(w)
    bias = np.zeros((direction_count, 2 * w.shape[1]), x.dtype) if bias is None else bias
    zeros = np.zeros((direction_count, batch_size, r.shape[2]), x.dtype)
    states = [(zeros if s is None else s.swapaxes(0, layout)).copy() for s in initial_states]
    names = activations or default_activations * direction_count
    functions = list(_bind_activations(names, activation_alpha, activation_beta))
    function_count = len(default_activations)
    y = np.zeros((step_count, *zeros.shape), x.dtype)
    for d in range(direction_count):
        f = functions[d * function_count : (d + 1) * function_count]
        input_bias, recurrent_bias = np.split(bias[d], 2)
        gates = x @ w[d].T + input_bias
        for t in range(step_count)[:: -1 if d or direction == "reverse" else 1]:
            next_states = cell(d, f, gates[t], r[d].T, recurrent_bias, *(s[d] for s in states))
            active_rows = slice(None) if lengths is None else t < lengths
            y[t, d, active_rows] = next_states[0][active_rows]
            for state, next_state in zip(states, next_states, strict=True):
                state[d, active_rows] = next_state[active_rows]
    return y.transpose(2, 0, 1, 3) if layout else y, *(s.swapaxes(0, layout) for s in states)


def _apply_clip(x: Array, clip: float | None) -> Array:
    return x if clip is None else np.clip(x, -clip, clip)


@register_kernel("RNN")
def compute_rnn(*inputs: Any, clip: float | None = None, **attributes: Any) -> tuple[Array, ...]:
    def run_cell(_: int, f: Any, gates: Array, r: Array, bias: Array, h: Array) -> Any:
        return (f[0](_apply_clip(gates + h @ r + bias, clip)),)

    *operands, h = (*inputs, None, None, None)[:6]
    return _unroll_cell(run_cell, ["tanh"], operands, [h], **attributes)


@register_kernel("GRU")
def compute_gru(
    *inputs: Any, clip: float | None = None, linear_before_reset: int = 0, **attributes: Any
) -> tuple[Array, ...]:
    def run_cell(_: int, f: Any, gates: Array, r: Array, bias: Array, h: Array) -> Any:
        split = 2 * h.shape[1]
        activated = f[0](_apply_clip(gates[:, :split] + h @ r[:, :split] + bias[:split], clip))
        update_gate, reset_gate = np.split(activated, 2, axis=1)
        if linear_before_reset:
            recurrence = reset_gate * (h @ r[:, split:] + bias[split:])
        else:
            recurrence = (reset_gate * h) @ r[:, split:] + bias[split:]
        candidate = f[1](_apply_clip(gates[:, split:] + recurrence, clip))
        return ((1 - update_gate) * candidate + update_gate * h,)

    *operands, h = (*inputs, None, None, None)[:6]
    return _unroll_cell(run_cell, ["sigmoid", "tanh"], operands, [h], **attributes)


@register_kernel("LSTM")
def compute_lstm(
    *inputs: Any, clip: float | None = None, input_forget: int = 0, **attributes: Any
) -> tuple[Array, ...]:
    *operands, h, c, peepholes = (*inputs, *[None] * 5)[:8]

    def run_cell(d: int, f: Any, gates: Array, r: Array, bias: Array, h: Array, c: Array) -> Any:
        input_sum, output_sum, forget_sum, cell_sum = np.split(gates + h @ r + bias, 4, axis=1)
        p = (0, 0, 0) if peepholes is None else np.split(peepholes[d], 3)
        input_gate = f[0](_apply_clip(input_sum + p[0] * c, clip))
        forget_gate = (
            1 - input_gate if input_forget else f[0](_apply_clip(forget_sum + p[2] * c, clip))
        )
        c = forget_gate * c + input_gate * f[1](_apply_clip(cell_sum, clip))
        return f[0](_apply_clip(output_sum + p[1] * c, clip)) * f[2](c), c

    return _unroll_cell(run_cell, ["sigmoid", "tanh", "tanh"], operands, [h, c], **attributes)
