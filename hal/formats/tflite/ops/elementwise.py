"""Elementwise operators. Their output has the layout of their input."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import reduce

import numpy as np
from onnx_ir import Value

from hal.descriptors import get_integer_range, is_float, to_dtype
from hal.errors import DeclineError
from hal.formats.tflite.constants import dequantize_array
from hal.formats.tflite.context import OperatorContext, register_converter
from hal.formats.tflite.emitter import Emitter, create_constant, get_dtype
from hal.formats.tflite.tensors import Tensor


def _emit_floor_mod(emit: Emitter, a: Value, b: Value) -> Value:
    if not is_float(get_dtype(a)):
        return emit("Mod", a, b)
    remainder = emit("Mod", a, b, fmod=1)
    signs_differ = emit("Less", emit("Mul", emit("Sign", remainder), b), 0)
    return emit("Where", signs_differ, emit("Add", remainder, b), remainder)


def _emit_floor_div(emit: Emitter, a: Value, b: Value) -> Value:
    if is_float(get_dtype(a)):
        return emit("Floor", emit("Div", a, b))
    return emit("Div", emit("Sub", a, emit("Mod", a, b)), b)


def _emit_atan2(emit: Emitter, y: Value, x: Value) -> Value:
    def has_sign_bit(value: Value) -> Value:  # The reciprocal makes -0 negative.
        return emit("Less", emit("Add", value, emit("Reciprocal", value)), 0)

    pi = np.array(math.pi, get_dtype(x))
    angle = emit("Atan", emit("Where", emit("Equal", y, 0), y, emit("Div", y, x)))
    offset = emit("Where", has_sign_bit(y), -pi, pi)
    return emit("Where", has_sign_bit(x), emit("Add", angle, offset), angle)


def _emit_right_shift(emit: Emitter, a: Value, b: Value) -> Value:
    """Divide by a power of two, because BitShift does not support signed integers."""
    powers = emit("Gather", 1 << np.arange(32), emit("Clip", emit.cast(b, np.int64), 0, 31))
    return _emit_floor_div(emit, emit.cast(a, np.int64), powers)


def _emit_square(emit: Emitter, x: Value) -> Value:
    return emit("Mul", x, x)


_ELEMENTWISE_OPS: dict[str, str | Callable[..., Value]] = {
    "ABS": "Abs",
    "ADD": "Add",
    "ADD_N": lambda emit, *inputs: reduce(lambda a, b: emit("Add", a, b), inputs),
    "ATAN2": _emit_atan2,
    "BITWISE_XOR": "BitwiseXor",
    "CEIL": "Ceil",
    "COS": "Cos",
    "DIV": "Div",
    "ELU": "Elu",
    "EQUAL": "Equal",
    "EXP": "Exp",
    "FLOOR": "Floor",
    "FLOOR_DIV": _emit_floor_div,
    "FLOOR_MOD": _emit_floor_mod,
    "GREATER": "Greater",
    "GREATER_EQUAL": "GreaterOrEqual",
    "HARD_SWISH": "HardSwish",
    "LESS": "Less",
    "LESS_EQUAL": "LessOrEqual",
    "LOG": "Log",
    "LOGICAL_AND": "And",
    "LOGICAL_NOT": "Not",
    "LOGICAL_OR": "Or",
    "LOGISTIC": "Sigmoid",
    "MAXIMUM": "Max",
    "MINIMUM": "Min",
    "MUL": "Mul",
    "NEG": "Neg",
    "NOT_EQUAL": lambda emit, a, b: emit("Not", emit("Equal", a, b)),
    "POW": "Pow",
    "PRELU": "PRelu",
    "RELU": "Relu",
    "RELU6": lambda emit, x: emit("Clip", x, 0, 6),
    "RELU_0_TO_1": lambda emit, x: emit("Clip", x, 0, 1),
    "RELU_N1_TO_1": lambda emit, x: emit("Clip", x, -1, 1),
    "RIGHT_SHIFT": _emit_right_shift,
    "ROUND": "Round",
    "RSQRT": lambda emit, x: emit("Reciprocal", emit("Sqrt", x)),
    "SIGN": "Sign",
    "SIN": "Sin",
    "SQRT": "Sqrt",
    "SQUARE": _emit_square,
    "SQUARED_DIFFERENCE": lambda emit, a, b: _emit_square(emit, emit("Sub", a, b)),
    "STABLEHLO_ADD": "Add",
    "STABLEHLO_MAXIMUM": "Max",
    "STABLEHLO_MINIMUM": "Min",
    "STABLEHLO_MULTIPLY": "Mul",
    "SUB": "Sub",
    "TANH": "Tanh",
}
"""The ONNX operator type for each TFLite operator, or a function that emits its decomposition."""


@register_converter(*_ELEMENTWISE_OPS)
def _convert_elementwise(op: OperatorContext) -> None:
    emit, rule, indices = op.emit, _ELEMENTWISE_OPS[op.type], range(len(op.inputs))
    nchw = op.should_use_nchw(*indices)
    values = [op.get_real(index, nchw) for index in indices]
    if not op.type.startswith("LOGICAL"):
        values = [emit.widen_integers(value) for value in values]
    result = emit(rule, *values) if isinstance(rule, str) else rule(emit, *values)
    op.set_output(op.apply_fused_activation(result), nchw)


@register_converter("LEAKY_RELU")
def _convert_leaky_relu(op: OperatorContext) -> None:
    nchw, alpha = op[0].is_nchw, float(op.options["alpha"])
    op.set_output(op.emit("LeakyRelu", op.get_real(0, nchw), alpha=alpha), nchw)


@register_converter("GELU")
def _convert_gelu(op: OperatorContext) -> None:
    nchw, approximate = op[0].is_nchw, "tanh" if op.options["approximate"] else "none"
    op.set_output(op.emit("Gelu", op.get_real(0, nchw), approximate=approximate), nchw)


@register_converter("SELECT", "SELECT_V2")
def _convert_select(op: OperatorContext) -> None:
    selects_rows = op.type == "SELECT" and op[0].rank == 1 and op[1].rank > 1
    nchw = not selects_rows and op.should_use_nchw(0, 1, 2)
    condition = op.get_raw(0, nchw)
    if selects_rows:
        condition = op.emit("Unsqueeze", condition, range(1, op[1].rank))
    op.set_output(op.emit.select(condition, op.get_raw(1, nchw), op.get_raw(2, nchw)), nchw)


_SATURATING_DTYPES = tuple(map(to_dtype, ("int32", "int16", "uint8", "int4", "uint4", "int2")))
"""TFLite saturates a cast from float32 to these types. ONNX leaves overflow undefined."""


@register_converter("CAST")
def _convert_cast(op: OperatorContext) -> None:
    """CAST converts the stored values and ignores the quantization of both tensors."""
    emit, info = op.emit, op.outputs[0]
    if info.dtype is not None and info.dtype.kind == "c":
        real = emit.cast(op.get_raw(0), np.float32)
        parts = Tensor.from_value(info, real), Tensor.from_value(info, emit("Mul", real, 0))
        op.results[0] = Tensor(info, complex_parts=parts)
        return
    source = op[0].complex_parts[0] if op[0].complex_parts else op[0]
    x = source.native_value
    bounds = get_integer_range(info.dtype) if info.dtype in _SATURATING_DTYPES else None
    if bounds is None or get_dtype(x) != np.float32:
        result = emit.cast(x, info.dtype)
    elif info.dtype == np.int32:  # float32 cannot represent the maximum of int32.
        result = emit.cast(emit("Max", x, bounds[0]), np.int32)
        result = emit("Where", emit("Less", x, 2**31), result, np.array(bounds[1], np.int32))
    else:
        result = emit.cast(emit("Clip", x, *bounds), info.dtype)
    op.set_output(result, source.is_nchw)


@register_converter("QUANTIZE")
def _convert_quantize(op: OperatorContext) -> None:
    emit, input_quant, output_quant = op.emit, op[0].info.quant, op.outputs[0].quant
    nchw = op[0].is_nchw and (output_quant is None or output_quant.axis is None)
    x = op.get_real(0, nchw)
    if input_quant and not is_float(get_dtype(x)):  # ONNX has no zero point for int32.
        centered = emit("Sub", emit.cast(x, np.float32), float(input_quant.zero_points[0]))
        x = emit("Mul", centered, float(input_quant.scales[0]))
    op.set_output(x, nchw)


@register_converter("DEQUANTIZE")
def _convert_dequantize(op: OperatorContext) -> None:
    tensor = op[0]
    if tensor.quant and tensor.constant is not None:
        op.emit.state.memory_budget.consume(4 * tensor.constant.size)
        array = dequantize_array(tensor.constant, tensor.quant)
        op.set_output(create_constant(array, op.outputs[0].name))
    else:
        op.set_output(op.get_real(0, tensor.is_nchw), tensor.is_nchw)


@register_converter("DENSIFY")
def _convert_densify(op: OperatorContext) -> None:
    """`decode_constant` has already made the input dense."""
    op.set_output(op.get_raw(0))


@register_converter("FAKE_QUANT")
def _convert_fake_quant(op: OperatorContext) -> None:
    emit, nchw = op.emit, op[0].is_nchw
    bits, low, high = (op.options[name] for name in ("num_bits", "min", "max"))
    if not 2 <= bits <= 16 or not low < high:
        raise ValueError(f"expected num_bits in 2..16 and min < max, got {bits}, {low} and {high}")
    max_level = (1 << bits) - 1 - int(op.options["narrow_range"])
    low, high = np.float32(low), np.float32(high)
    scale = float((high - low) / max_level)
    zero_point = min(max(math.floor(-low / scale + 0.5), 0), max_level)
    x = emit("Clip", op.get_real(0, nchw), -zero_point * scale, (max_level - zero_point) * scale)
    levels = emit("Floor", emit("Add", emit("Div", x, scale), 0.5))
    op.set_output(emit("Mul", levels, scale), nchw)


@register_converter("BUCKETIZE")
def _convert_bucketize(op: OperatorContext) -> None:
    emit = op.emit
    x = emit("Unsqueeze", emit.cast(op.get_raw(0), np.float64), [-1])
    is_above = emit("GreaterOrEqual", x, np.array(op.options["boundaries"] or (), np.float64))
    op.set_output(emit("ReduceSum", emit.cast(is_above, np.int32), [-1], keepdims=0))


@register_converter("BITCAST")
def _convert_bitcast(op: OperatorContext) -> None:
    source, target = get_dtype(op[0].native_value), np.dtype(op.outputs[0].dtype)
    if source.kind not in "iu" or target.kind not in "iu" or source.itemsize != target.itemsize:
        raise DeclineError(f"only integers of equal size are supported, not {source} to {target}")
    op.set_output(op[0].native_value, op[0].is_nchw)
