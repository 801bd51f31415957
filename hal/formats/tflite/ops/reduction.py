"""Operators that work along axes: reductions, softmax, top-k and cumulative sums."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from hal.formats.tflite.context import OperatorContext, normalize_axis, register_converter
from hal.formats.tflite.emitter import get_dtype
from hal.formats.tflite.tensors import emit_dequantize, get_nchw_perm

_REDUCTIONS = {
    "MEAN": "ReduceMean",
    "REDUCE_ALL": "ReduceMin",
    "REDUCE_ANY": "ReduceMax",
    "REDUCE_MAX": "ReduceMax",
    "REDUCE_MIN": "ReduceMin",
    "REDUCE_PROD": "ReduceProd",
    "SUM": "ReduceSum",
}


def _is_layout_independent(removed_axes: list[int], rank: int) -> bool:
    """Whether the axes other than `removed_axes` have the same order in NCHW and in NHWC."""
    remaining = [a for a in get_nchw_perm(rank) if a not in [r % rank for r in removed_axes]]
    return remaining == sorted(remaining)


@register_converter(*_REDUCTIONS)
def _convert_reduction(op: OperatorContext) -> None:
    emit, keepdims, op_type = op.emit, int(op.options["keep_dims"]), _REDUCTIONS[op.type]
    if op[1].constant is None:
        dynamic_axes, x = emit.make_vector(op.get_raw(1)), emit.widen_integers(op.get_real(0))
        op.set_output(emit(op_type, x, dynamic_axes, keepdims=keepdims, noop_with_empty_axes=1))
        return
    axes, rank = op.get_int_list(1, "axes"), op[0].rank
    if not axes or not rank:
        op.set_output(op.get_real(0))
        return
    nchw = op[0].is_nchw and (keepdims == 1 or _is_layout_independent(axes, rank))
    axes = sorted({normalize_axis(axis, rank, nchw) for axis in axes})
    x = emit.widen_integers(op.get_real(0, nchw))
    op.set_output(emit(op_type, x, axes, keepdims=keepdims), nchw and keepdims == 1)


@register_converter("ARG_MAX", "ARG_MIN")
def _convert_arg_min_max(op: OperatorContext) -> None:
    emit, axis = op.emit, op.get_int_list(1, "axis")[0]
    nchw = op[0].is_nchw and _is_layout_independent([axis], op[0].rank)
    x, axis = op.get_raw(0, nchw), normalize_axis(axis, op[0].rank, nchw)
    if get_dtype(x) not in (np.int8, np.uint8):
        x = emit.widen_integers(x)
    op.set_output(emit("ArgMax" if op.type == "ARG_MAX" else "ArgMin", x, axis=axis, keepdims=0))


@register_converter("SOFTMAX")
def _convert_softmax(op: OperatorContext) -> None:
    emit, beta, quant = op.emit, op.options["beta"], op[0].quant
    x = op.get_raw(0)  # NHWC, because engines transpose the input for any axis but the last.
    if quant and beta > 0:
        x = emit_dequantize(emit, x, replace(quant, scales=quant.scales * np.float32(beta)))
    else:
        x = op.get_real(0) if beta == 1 else emit("Mul", op.get_real(0), float(beta))
    op.set_output(emit("Softmax", x, axis=-1))


@register_converter("LOG_SOFTMAX")
def _convert_log_softmax(op: OperatorContext) -> None:
    op.set_output(op.emit("LogSoftmax", op.get_real(0), axis=-1))


@register_converter("L2_NORMALIZATION")
def _convert_l2_normalization(op: OperatorContext) -> None:
    emit, nchw = op.emit, op[0].is_nchw
    x = op.get_real(0, nchw)
    norm = emit("ReduceL2", x, [1 if nchw else -1])
    op.set_output(emit("Div", x, emit("Max", norm, 1e-6)), nchw)


@register_converter("CUMSUM")
def _convert_cumsum(op: OperatorContext) -> None:
    exclusive, reverse = (int(op.options[name]) for name in ("exclusive", "reverse"))
    axis = op.emit.reshape(op.get_raw(1), [])
    op.set_output(op.emit("CumSum", op.get_real(0), axis, exclusive=exclusive, reverse=reverse))


@register_converter("TOPK_V2")
def _convert_top_k(op: OperatorContext) -> None:
    emit, x = op.emit, op.emit.widen_integers(op.get_raw(0))
    values, indices = emit.add_typed("TopK", 2, x, emit.make_vector(op.get_raw(1)))
    op.set_output(values)
    op.set_output(indices, index=1)


@register_converter("UNIQUE")
def _convert_unique(op: OperatorContext) -> None:
    x = op.get_raw(0)
    x = op.emit.cast(x, np.int64) if get_dtype(x).kind in "iu" else x
    values, _, inverse_indices = op.emit.add_typed("Unique", 3, x, sorted=0)
    op.set_output(values)
    op.set_output(inverse_indices, index=1)
