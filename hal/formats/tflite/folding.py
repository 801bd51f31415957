"""Constant folding during import, for weight preprocessing and shape arithmetic.

Backends fold all other operators.
"""

import math
from collections.abc import Callable, Mapping
from functools import reduce
from typing import Any

import numpy as np
import onnx_ir as ir

from hal.descriptors import Array

_MAX_FOLDED_ELEMENTS = 4096
_NON_GROWING_OPS = {"Cast", "Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze"}
"""These have no more output elements than input elements, so they are folded at any size."""


def fold_operator(op_type: str, inputs: list[Array], attrs: Mapping[str, Any]) -> Array | None:
    """Evaluate an operator in `FOLD_KERNELS`. Return None for complex inputs or a large output."""
    if any(array.dtype.kind == "c" for array in inputs):
        return None
    if op_type not in _NON_GROWING_OPS and _bound_size(op_type, inputs) > _MAX_FOLDED_ELEMENTS:
        return None
    with np.errstate(all="ignore"):
        return np.asarray(FOLD_KERNELS[op_type](*inputs, **attrs), order="C")


def _bound_size(op_type: str, inputs: list[Array]) -> float:
    """Return an upper bound on the number of output elements."""
    if op_type == "Range":
        start, limit, step = (float(array) for array in inputs)
        return abs((limit - start) / step) if step else math.inf
    if op_type in ("Concat", "ReduceProd"):
        return sum(array.size for array in inputs)
    if op_type == "Gather":
        return inputs[0].size * inputs[1].size
    return math.prod(np.broadcast_shapes(*(array.shape for array in inputs)))


def _fold_div(a: Array, b: Array) -> Any:
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


def _fold_slice(data: Array, starts: Array, ends: Array, axes: Array, steps: Any = None) -> Array:
    slices = [slice(None)] * data.ndim
    for index, axis in enumerate(axes):
        slices[axis] = slice(starts[index], ends[index], 1 if steps is None else steps[index])
    return data[tuple(slices)]


def _fold_reshape(data: Array, shape: Array, allowzero: int | None = None) -> Array:
    return data.reshape([s if s or allowzero else data.shape[i] for i, s in enumerate(shape)])


FOLD_KERNELS: dict[str, Callable[..., Any]] = {
    "Add": np.add,
    "Cast": lambda x, to: x.astype(ir.DataType(to).numpy()),
    "Concat": lambda *inputs, axis: np.concatenate(inputs, axis),
    "Div": _fold_div,
    "Equal": np.equal,
    "Floor": np.floor,
    "Gather": lambda x, indices, axis=0: x.take(indices, axis),
    "Less": np.less,
    "Max": lambda *inputs: reduce(np.maximum, inputs),
    "Min": lambda *inputs: reduce(np.minimum, inputs),
    "Mod": lambda a, b, fmod=0: (np.fmod if fmod else np.mod)(a, b),
    "Mul": np.multiply,
    "Neg": np.negative,
    "Range": lambda start, limit, step: np.arange(start, limit, step, dtype=start.dtype),
    "ReduceProd": lambda x, axes, keepdims: x.prod(tuple(axes), x.dtype, keepdims=bool(keepdims)),
    "Reshape": _fold_reshape,
    "Slice": _fold_slice,
    "Squeeze": lambda x, axes=None: x.squeeze(None if axes is None else tuple(axes)),
    "Sub": np.subtract,
    "Transpose": lambda x, perm: x.transpose(perm),
    "Unsqueeze": lambda x, axes: np.expand_dims(x, tuple(axes)),
    "Where": np.where,
}
