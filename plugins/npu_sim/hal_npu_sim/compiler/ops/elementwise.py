"""Binary arithmetic, and quantization and dequantization at a model's float boundaries."""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any

import numpy as np

from hal.plugin import DeclineError, Op, get_dtype_name
from hal_npu_sim import commands as isa
from hal_npu_sim.commands import HEADROOM_BITS
from hal_npu_sim.compiler.lowering import (
    Lowering,
    create_scale,
    dequantize_constant,
    get_output_stage,
    get_quantization,
    get_static_shape,
    is_from_tflite,
    register_rule,
    require,
    require_8_bit_dtype,
)
from hal_npu_sim.compiler.ops.activations import lower_to_lookup
from hal_npu_sim.compiler.ops.elementwise_task import add_elementwise_task
from hal_npu_sim.compiler.tensors import Tensor

_FUNCTIONS: dict[str, isa.Function] = {
    "Add": "add",
    "Sub": "sub",
    "Mul": "mul",
    "Max": "max",
    "Min": "min",
    "PRelu": "prelu",
}
_SCALAR_FUNCTIONS: dict[str, Callable[[Any, Any], Any]] = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Div": np.divide,
    "Max": np.maximum,
    "Min": np.minimum,
    "Pow": np.power,
    "PRelu": lambda x, slope: np.where(x < 0, x * slope, x),
}


@register_rule(*_SCALAR_FUNCTIONS)
def _lower_binary(lowering: Lowering, op: Op) -> None:
    allow_raw = not op.quantized and op.type in ("Max", "Min")
    output_quant = get_quantization(op.outputs[0], allow_raw=allow_raw)
    require(len(op.inputs) == 2, "the NPU combines two tensors at a time")
    if op.quantized and _try_lower_with_scalar(lowering, op):
        return
    require(op.type in _FUNCTIONS, f"the NPU has {op.type} only with a single constant scalar")
    a, b = (get_quantization(operand, allow_raw=allow_raw) for operand in op.inputs)
    function = _FUNCTIONS[op.type]
    if function in ("mul", "prelu"):
        factors = a.scale / output_quant.scale, 1.0, a.scale * b.scale / output_quant.scale
    else:
        common_scale = 2 * max(a.scale, b.scale)
        require(
            common_scale < output_quant.scale * 2**18,
            "its output's scale is too small relative to its inputs'",
        )
        factors = (
            a.scale / common_scale,
            b.scale / common_scale,
            common_scale / (2**HEADROOM_BITS * output_quant.scale),
        )
    left, right, result = map(create_scale, factors)
    operation = isa.Elementwise(
        function, (a.zero_point, b.zero_point), (left, right, result), get_output_stage(op)
    )
    _add_broadcast_task(
        lowering, op, operation, [lowering.get_tensor(operand) for operand in op.inputs]
    )


def _try_lower_with_scalar(lowering: Lowering, op: Op) -> bool:
    """Lower `op` to a lookup table if one operand is a constant scalar that no command accepts.

    Return whether it was lowered.
    """
    index = int(op.inputs[1].is_constant)
    scalar, other = op.inputs[index], op.inputs[1 - index]
    is_scalar = scalar.is_constant and prod(get_static_shape(scalar)) == 1
    if not is_scalar or (scalar.quant and op.type in _FUNCTIONS):
        return False
    function, value = _SCALAR_FUNCTIONS[op.type], dequantize_constant(scalar).item()
    lower_to_lookup(
        lowering, op, other, lambda x: function(x, value) if index else function(value, x)
    )
    return True


def _add_broadcast_task(
    lowering: Lowering, op: Op, operation: isa.Operation, inputs: Sequence[Tensor]
) -> None:
    shape = get_static_shape(op.outputs[0])
    inputs = [tensor.broadcast(shape) for tensor in inputs]
    # The output takes the memory layout of the largest non-constant input.
    largest = max(
        inputs, key=lambda tensor: (not tensor.buffer.constant) * tensor.buffer.array.size
    )
    add_elementwise_task(
        lowering, operation, inputs, lowering.create_tensor(op.outputs[0], largest.order)
    )


@register_rule("QuantizeLinear", "DequantizeLinear")
def _lower_conversion(lowering: Lowering, op: Op) -> None:
    data, scales, zero_points = op.inputs[0], op.inputs[1], op.input(2)
    integers, floats = (op.outputs[0], data)[:: 1 if op.type == "QuantizeLinear" else -1]
    dtype = require_8_bit_dtype(integers)
    for operand in (floats, scales):
        reason = f"the NPU converts only to and from float32, not {get_dtype_name(operand.dtype)}"
        require(operand.dtype == np.float32, reason)
    if scales.constant is None or (zero_points and zero_points.constant is None):
        raise DeclineError("its scale and zero point must be constant")
    require(not op.attrs.get("block_size"), "the NPU has no blocked quantization")
    require(op.attrs.get("precision", 0) in (0, 1), "the NPU divides in float32")
    scale_shape = [1] * len(get_static_shape(data))
    if scales.constant.size > 1:
        scale_shape[op.attrs.get("axis", 1)] = -1
    offsets = (
        np.zeros(1, dtype)
        if zero_points is None or zero_points.constant is None
        else zero_points.constant
    )
    constants = [
        Tensor.from_constant(values.reshape(scale_shape)) for values in (scales.constant, offsets)
    ]
    operation = isa.Convert("away" if is_from_tflite(op) else "even")
    _add_broadcast_task(lowering, op, operation, [lowering.get_tensor(data), *constants])
