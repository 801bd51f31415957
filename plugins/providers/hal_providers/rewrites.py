"""Equivalent nodes for operators that WebGPU's or OpenVINO's kernels compute incorrectly."""

from typing import Any

import numpy as np

from hal.plugin import Mapper, Op, is_float
from hal_cpu.ort.dataflow import may_be_nonfinite

_GUARDED_KEY = "hal_providers.guarded"
"""Marks a node inside a rewrite that corrects it, so that it is not rewritten again."""


def is_guarded(op: Op) -> bool:
    """Return whether `op` was added by `repeat_guarded`."""
    return _GUARDED_KEY in op.node.metadata_props


def needs_nonfinite_guard(op: Op) -> bool:
    """Return whether NaN or -inf can reach a float operator that is not guarded yet."""
    x = op.inputs[0]
    if op.quantized or is_guarded(op):
        return False
    is_floating = x.dtype is not None and is_float(x.dtype)
    return is_floating and (op.type.startswith("Reduce") or may_be_nonfinite(x.value))


def guard_nonfinite(op: Op, mapper: Mapper) -> Any:
    """Apply a maximum or minimum to the category of each element too, and correct its result."""
    if len(op.outputs) > 1:
        return None
    x, sign = op.inputs[0], -1 if op.type == "ReduceMin" else 1

    def add_where(comparison: str, value: Any, bound: float, if_true: float, if_false: Any) -> Any:
        condition = mapper.add(comparison, value, mapper.constant(bound, x.dtype))
        return mapper.add("Where", condition, mapper.constant(if_true, x.dtype), if_false)

    # 0 for -inf, 2 for NaN, which fails both comparisons, and 1 for any other value.
    categories = add_where("Less", x, np.inf, 0, mapper.constant(2 * sign, x.dtype))
    categories = add_where("Greater", x, -np.inf, sign, categories)
    y, category = (repeat_guarded(op, mapper, value) for value in (x, categories))
    if op.type.endswith("Pool"):
        y = add_where("Less", category, 0.5, -np.inf, y)
    return add_where("Greater" if sign > 0 else "Less", category, 1.5 * sign, np.nan, y)


def guard_exp(op: Op, mapper: Mapper) -> Any:
    """Pass NaN through. The kernel returns inf for it. Passing +inf through is correct too."""
    x = op.inputs[0]
    is_below_infinity = mapper.add("Less", x, mapper.constant(np.inf, x.dtype))
    return mapper.add("Where", is_below_infinity, repeat_guarded(op, mapper, x), x)


def repeat_guarded(op: Op, mapper: Mapper, *inputs: Any) -> Any:
    """Add `op` with its first inputs replaced by `inputs`, and mark the node for `is_guarded`."""
    result: Any = mapper.repeat(*inputs, *op.inputs[len(inputs) :])[0]
    result.producer().metadata_props[_GUARDED_KEY] = "1"
    return result


def flatten_softmax(op: Op, mapper: Mapper) -> Any:
    """Rewrite `op` to normalize the last axis of its flattened input.

    Before opset 13, Softmax normalizes over all axes from `axis` on.
    """
    x, axis = op.inputs[0], op.attrs["axis"]
    (rows,) = mapper.repeat(mapper.add("Flatten", x, axis=axis), axis=-1 if op.opset > 10 else 1)
    return mapper.add("Reshape", rows, mapper.add("Shape", x))
