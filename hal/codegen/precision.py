"""Chooses the buffers that `allow_fp16` stores as float16. All arithmetic stays float32."""

from __future__ import annotations

from collections.abc import Collection

import numpy as np

from hal.codegen.expressions import FLOAT
from hal.codegen.kernels.kernel import Kernel
from hal.codegen.kernels.matmul import Matmul
from hal.codegen.kernels.reduction import Reduction
from hal.codegen.kernels.stencil import Stencil
from hal.codegen.views import Buffer, View

_FLOAT16_MAX = 65504
_MIN_TENSOR_MAGNITUDE = 2**-12
"""A tensor whose greatest value is below this has most of its values among the subnormals."""


def assign_float16_storage(kernels: list[Kernel], outputs: Collection[Buffer]) -> list[str]:
    """Store the weights and results of products and pools as float16.

    Returns the nodes that stay float32 because float16 cannot hold one of their constants. Their
    inputs, and all that is computed from their results, may be as extreme, and stay float32 too.
    """
    float32_nodes: dict[str, None] = {}
    float32_buffers, extreme_buffers, candidates = set(outputs), set[Buffer](), set[Buffer]()
    for kernel in kernels:
        body = kernel.body
        if not all(map(_fits_float16, kernel.input_views)):
            float32_nodes |= dict.fromkeys(kernel.nodes)
            extreme_buffers.update(kernel.outputs)
            float32_buffers.update(kernel.inputs)
            continue
        if isinstance(body, Matmul) and body.is_packed:
            candidates.add(body.right.buffer)
        if isinstance(body, Reduction):  # it may sum squares
            float32_buffers.update(kernel.inputs)
        if not extreme_buffers.isdisjoint(kernel.inputs):
            extreme_buffers.update(kernel.outputs)
        (candidates if isinstance(body, Matmul | Stencil) else float32_buffers).update(
            kernel.outputs
        )
    for buffer in candidates - float32_buffers - extreme_buffers:
        if buffer.dtype == FLOAT:
            buffer.storage_dtype = np.dtype(np.float16)
    return list(float32_nodes)


def _fits_float16(view: View) -> bool:
    """Return False if `view` reads a float constant that is outside the range of float16."""
    if view.buffer.compute_content is None or view.dtype.kind != "f":
        return True
    if view.is_scalar_constant:
        values = view.to_scalar()
    else:
        values = view.to_array() if view.is_constant else view.buffer.compute_content()
    magnitudes = np.abs(values)
    largest = float(np.max(magnitudes, where=np.isfinite(magnitudes), initial=0))
    return largest == 0 or _MIN_TENSOR_MAGNITUDE <= largest <= _FLOAT16_MAX
