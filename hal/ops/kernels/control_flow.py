"""Loop, Scan, If and optional values. An optional is represented by its content, or None."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import count, zip_longest
from typing import Any

import numpy as np
import onnx

from hal.descriptors import Array
from hal.ops.kernels.evaluator import Evaluator, register_kernel


@register_kernel("Loop")
def run_loop(
    trip_count: Array | None,
    condition: Any = None,
    *state: Any,
    body: Evaluator,
    context: dict[str, Any],
) -> tuple[Any, ...]:
    has_condition = condition is not None
    condition = condition if has_condition else np.array(True)
    output_types = body.output_types[1 + len(state) :]
    scan_outputs: list[list[Array]] = [[] for _ in body.output_names[1 + len(state) :]]
    max_iterations = math.inf if trip_count is None else trip_count
    for iteration in count():
        if (has_condition and not condition) or iteration >= max_iterations:
            break
        inputs = np.array(iteration, np.int64), condition, *state
        feed = dict(zip(body.input_names, inputs, strict=True))
        condition, *results = body.compute(context | feed)
        state = tuple(results[: len(state)])
        for items, item in zip(scan_outputs, results[len(state) :], strict=True):
            items.append(item)
    return *state, *map(_stack_scan_output, scan_outputs, output_types)


@register_kernel("Scan")
def run_scan(
    *inputs: Array,
    body: Evaluator,
    context: dict[str, Any],
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
) -> tuple[Array, ...]:
    """`onnx.reference` scans only forward, and only along the first axis."""
    state_count = len(inputs) - num_scan_inputs
    state, output_types = inputs[:state_count], body.output_types[state_count:]
    scan_inputs: Any = zip_longest(
        inputs[state_count:], scan_input_axes, scan_input_directions, fillvalue=0
    )
    sequences = [
        np.moveaxis(x, axis, 0)[:: -1 if is_reversed else 1] for x, axis, is_reversed in scan_inputs
    ]
    scan_outputs: list[list[Array]] = [[] for _ in output_types]
    for rows in zip(*sequences, strict=True):
        feed = dict(zip(body.input_names, (*state, *map(np.asarray, rows)), strict=True))
        results = body.compute(context | feed)
        state = tuple(results[:state_count])
        for items, item in zip(scan_outputs, results[state_count:], strict=True):
            items.append(item)
    stacks = map(_stack_scan_output, scan_outputs, output_types)
    outputs: Any = zip_longest(stacks, scan_output_axes, scan_output_directions, fillvalue=0)
    return *state, *(
        np.moveaxis(y[:: -1 if is_reversed else 1], 0, axis) for y, axis, is_reversed in outputs
    )


def _stack_scan_output(items: list[Array], item_type: onnx.TypeProto) -> Array:
    if items:
        return np.stack(items)
    tensor = item_type.tensor_type
    dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type or onnx.TensorProto.FLOAT)
    return np.empty((0, *(dim.dim_value for dim in tensor.shape.dim)), dtype)


@register_kernel("If")
def run_if(
    condition: Array, *, then_branch: Evaluator, else_branch: Evaluator, context: dict[str, Any]
) -> tuple[Any, ...]:
    return tuple((then_branch if condition.item() else else_branch).compute(context))


@register_kernel("Optional", "Identity")
def compute_identity(x: Any = None) -> tuple[Any]:
    return (x,)
