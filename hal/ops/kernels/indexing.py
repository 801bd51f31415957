"""Gathers, scatters and reshapes, vectorized and valid for empty tensors."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from hal.descriptors import Array
from hal.ops.kernels.evaluator import Kernel, register_kernel

_REDUCTIONS: dict[str, np.ufunc] = {
    "add": np.add,
    "mul": np.multiply,
    "max": np.maximum,
    "min": np.minimum,
}


@register_kernel("Flatten")
def compute_flatten(x: Array, *, axis: int) -> Array:
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


@register_kernel("GatherND")
def compute_gather_nd(data: Array, indices: Array, *, batch_dims: int = 0) -> Array:
    batches = np.indices(indices.shape[:-1], sparse=True)[:batch_dims]
    return np.asarray(data[(*batches, *np.moveaxis(indices, -1, 0))])


@register_kernel("OneHot")
def compute_one_hot(indices: Array, depth: Array, values: Array, *, onnx_kernel: Kernel) -> Any:
    """`indices` and `depth` may be floats, and `depth` may have shape [1]."""
    return onnx_kernel(indices.astype(np.int64), np.array(int(depth.item())), values)


@register_kernel("CumSum", "CumProd")
def compute_cumulative(x: Array, axis: Array, *, onnx_kernel: Kernel) -> Any:
    """PyTorch exports `axis` with shape [1], which other engines accept."""
    return onnx_kernel(x, axis.reshape(()))


def _scatter_updates(data: Array, index: tuple[Any, ...], updates: Array, reduction: str) -> Array:
    result = data.copy()
    if reduction == "none":
        result[index] = updates
    else:
        _REDUCTIONS[reduction].at(result, index, updates)
    return result


@register_kernel("ScatterND")
def compute_scatter_nd(
    data: Array,
    indices: Array,
    updates: Array,
    *,
    reduction: str = "none",
    onnx_kernel: Kernel,
) -> Any:
    if reduction == "mean":
        return onnx_kernel(data, indices, updates)
    return _scatter_updates(data, tuple(np.moveaxis(indices, -1, 0)), updates, reduction)


@register_kernel("ScatterElements", "Scatter")
def compute_scatter_elements(
    *inputs: Array, axis: int, reduction: str = "none", onnx_kernel: Kernel
) -> Any:
    if reduction == "mean":
        return onnx_kernel(*inputs)
    data, indices, updates = inputs
    index: list[Array] = list(np.indices(indices.shape, sparse=True))
    index[axis] = indices
    return _scatter_updates(data, tuple(index), updates, reduction)
