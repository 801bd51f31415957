"""Makes QuantizeLinear and DequantizeLinear outside a QDQ group exact on OpenVINO's CPU device.

OpenVINO merges the scale and zero point into one multiply-add. That changes the last bit of a
dequantized value, and the direction in which a tie is rounded. It also needs both operators to run
a layer in int8, so the rewrites keep every node that leads to such a layer.
"""

from typing import Any

import numpy as np
import onnx_ir as ir

from hal.plugin import Mapper, Op, get_integer_range
from hal_cpu.ort.dataflow import MOVEMENT_TYPES, PRODUCT_TYPES
from hal_providers.common_bugs import KnownBug
from hal_providers.rewrites import is_guarded, repeat_guarded

_PASS_THROUGH_TYPES = MOVEMENT_TYPES | {"Clip", "Concat", "MaxPool", "Relu"}
_MIN_ROUND_OPSET = 11


def _may_misround_ties(op: Op) -> bool:
    dtype = op.outputs[0].dtype
    is_integer = dtype is None or get_integer_range(dtype) is not None
    return is_integer and not op.quantized and not is_guarded(op)


def _round_before_quantizing(op: Op, mapper: Mapper) -> Any:
    """Round the input to a multiple of the scale, so that QuantizeLinear gets no tie."""
    x = op.inputs[0]
    if x.dtype != np.float32 or not _is_rewritable(op):
        return None
    scale = _broadcast_scale(op, mapper)
    rounded = mapper.add("Mul", mapper.add("Round", mapper.add("Div", x, scale)), scale)
    return repeat_guarded(op, mapper, rounded)


def _may_dequantize_inexactly(op: Op) -> bool:
    """Return whether the inexact result of the DequantizeLinear `op` may be read as floats.

    A layer or group that runs on the integers never reads the inexact values.
    """
    zero_point, y = op.input(2), op.outputs[0].value
    if zero_point is None or op.inputs[0].is_constant or is_guarded(op):
        return False
    has_offset = zero_point.constant is None or bool(zero_point.constant.any())
    return has_offset and (y.is_graph_output() or not _may_run_on_integers(y))


def _dequantize_in_two_steps(op: Op, mapper: Mapper) -> Any:
    """Subtract the zero point, and then scale. A Round keeps OpenVINO from merging the steps."""
    x, scale = op.inputs[:2]
    if not _is_rewritable(op) or _may_run_on_integers(op.outputs[0].value):
        return None
    ones = mapper.constant(np.ones(scale.shape), np.float32)
    difference = mapper.add("Round", repeat_guarded(op, mapper, x, ones))
    return mapper.add("Mul", difference, _broadcast_scale(op, mapper))


def _may_run_on_integers(dequantized: ir.Value) -> bool:
    """Return whether `dequantized` reaches a product, or an operator that is quantized again."""
    pending, visited = [(dequantized, False)], set()
    while pending:
        value, is_computed = pending.pop()
        for node in value.consumers():
            if node.op_type == "QuantizeLinear" or node.op_type in PRODUCT_TYPES:
                return True
            computes = node.op_type not in _PASS_THROUGH_TYPES
            if not (computes and is_computed) and (node, is_computed) not in visited:
                visited.add((node, is_computed))
                pending += [(output, is_computed or computes) for output in node.outputs]
    return False


def _is_rewritable(op: Op) -> bool:
    """Return whether Round exists, and the scale is float32 and per tensor or per axis."""
    x, scale = op.inputs[:2]
    if op.opset < _MIN_ROUND_OPSET or op.attrs.get("block_size") or scale.dtype != np.float32:
        return False
    is_static_vector = len(scale.shape or ()) == 1 and isinstance(scale.shape[0], int)
    return scale.shape == () or (is_static_vector and x.shape is not None)


def _broadcast_scale(op: Op, mapper: Mapper) -> Any:
    """Return the scale of `op`, in a shape that broadcasts along its axis."""
    scale, rank = op.inputs[1], len(op.inputs[0].shape or ())
    if scale.shape == ():
        return scale
    shape = [-1, *[1] * (rank - 1 - op.attrs.get("axis", 1) % rank)] if rank else []
    if scale.constant is not None:
        return mapper.constant(scale.constant.reshape(shape))
    return mapper.add("Reshape", scale, mapper.constant(shape, np.int64))


QUANTIZATION_BUGS = (
    KnownBug(
        ("QuantizeLinear",),
        _may_misround_ties,
        "does not round ties to even in {}",
        _round_before_quantizing,
    ),
    KnownBug(
        ("DequantizeLinear",),
        _may_dequantize_inexactly,
        "rounds the last bit differently in {} with a zero point",
        _dequantize_in_two_steps,
    ),
)
