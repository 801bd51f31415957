"""Rough time estimates, which decide whether a partition gains more than its transfers cost."""

import math
from collections.abc import Iterable

import onnx_ir as ir

from hal.graph.value_info import get_dtype, get_shape
from hal.graph.view import Op
from hal.plugin.backend import Backend

# Nominal figures for a laptop's CPU and a PCIe accelerator, not measurements.
_CPU_OPERATIONS_PER_SECOND = 1e11
_CPU_BYTES_PER_SECOND = 1e10
_ACCELERATOR_SPEEDUP = 10
_LAST_RESORT_SLOWDOWN = 100
_TRANSFER_BYTES_PER_SECOND = 8e9
_ROUND_TRIP_SECONDS = 50e-6
_ASSUMED_DYNAMIC_SIZE = 16


def estimate_op_seconds(backend: Backend, op: Op) -> float:
    """Estimate the time of `op` from its arithmetic, its memory traffic and the device type."""
    compute_seconds = _estimate_operation_count(op) / _CPU_OPERATIONS_PER_SECOND
    memory_seconds = sum(map(_estimate_bytes, (*op.reads, *op.writes))) / _CPU_BYTES_PER_SECOND
    seconds = max(compute_seconds, memory_seconds)
    if backend.last_resort:
        return seconds * _LAST_RESORT_SLOWDOWN
    return seconds if backend.device.type == "cpu" else seconds / _ACCELERATOR_SPEEDUP


def estimate_transfer_seconds(values: Iterable[ir.Value]) -> float:
    """Estimate the time of one round trip to an accelerator that copies these values."""
    return _ROUND_TRIP_SECONDS + sum(map(_estimate_bytes, values)) / _TRANSFER_BYTES_PER_SECOND


def _estimate_shape(value: ir.Value | None) -> list[int]:
    shape = get_shape(value) if value else None
    return [dim if isinstance(dim, int) else _ASSUMED_DYNAMIC_SIZE for dim in shape or (None,)]


def _estimate_bytes(value: ir.Value) -> int:
    dtype = get_dtype(value)
    return math.prod(_estimate_shape(value)) * (4 if dtype is None else dtype.itemsize)


def _estimate_operation_count(op: Op) -> int:
    node = op.node
    output_size = math.prod(_estimate_shape(node.outputs[0]))
    if len(node.inputs) < 2:
        return output_size
    input_shape, weight_shape = map(_estimate_shape, node.inputs[:2])
    if op.type in ("Conv", "ConvInteger"):
        return 2 * output_size * math.prod(weight_shape[1:])
    if op.type == "ConvTranspose":
        return 2 * math.prod(input_shape) * math.prod(weight_shape[1:])
    if op.type in ("MatMul", "MatMulInteger", "Gemm"):
        return 2 * output_size * input_shape[0 if op.attrs.get("transA") else -1]
    if op.type in ("LSTM", "GRU", "RNN"):
        return 4 * math.prod(input_shape[:2]) * math.prod(weight_shape)
    return output_size
