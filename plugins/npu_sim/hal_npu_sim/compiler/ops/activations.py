"""Unary functions of 8-bit values, each lowered to a lookup table of 256 entries."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from hal.plugin import Array, Op, Operand
from hal_npu_sim import commands as isa
from hal_npu_sim.compiler import tflite_kernels
from hal_npu_sim.compiler.lowering import (
    Lowering,
    Quantization,
    create_output_stage,
    get_io_quantization,
    get_output_stage,
    get_parameter,
    get_quantization,
    get_static_shape,
    register_rule,
    require,
)
from hal_npu_sim.compiler.ops.elementwise_task import add_elementwise_task
from hal_npu_sim.compiler.tensors import Tensor

_erf = np.vectorize(math.erf)


def _compute_gelu(x: Array, approximate: str) -> Any:
    if approximate == "tanh":
        return x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))
    return x / 2 * (1 + _erf(x / math.sqrt(2)))


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "Abs": np.abs,
    "Ceil": np.ceil,
    "Celu": lambda x, alpha: np.maximum(x, 0) + np.minimum(alpha * np.expm1(x / alpha), 0),
    "Cos": np.cos,
    "Elu": lambda x, alpha: np.where(x < 0, alpha * np.expm1(x), x),
    "Erf": _erf,
    "Exp": np.exp,
    "Floor": np.floor,
    "Gelu": _compute_gelu,
    "HardSigmoid": lambda x, alpha, beta: np.clip(alpha * x + beta, 0, 1),
    "HardSwish": lambda x: x * np.clip(x / 6 + 0.5, 0, 1),
    "LeakyRelu": lambda x, alpha: np.where(x < 0, alpha * x, x),
    "Log": np.log,
    "Mish": lambda x: x * np.tanh(np.logaddexp(0, x)),
    "Neg": np.negative,
    "Reciprocal": np.reciprocal,
    "Round": np.rint,
    "Selu": lambda x, alpha, gamma: gamma * np.where(x > 0, x, alpha * np.expm1(x)),
    "Sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "Sign": np.sign,
    "Sin": np.sin,
    "Softplus": lambda x: np.logaddexp(0, x),
    "Softsign": lambda x: x / (1 + np.abs(x)),
    "Sqrt": np.sqrt,
    "Swish": lambda x, alpha: x / (1 + np.exp(-alpha * x)),
    "Tanh": np.tanh,
    "ThresholdedRelu": lambda x, alpha: np.where(x > alpha, x, 0),
}
"""ONNX's definitions. Each takes the operator's attributes by name."""


@register_rule(*_FUNCTIONS)
def _lower_unary(lowering: Lowering, op: Op) -> None:
    lower_to_lookup(lowering, op, op.inputs[0], lambda x: _FUNCTIONS[op.type](x, **op.attrs))


def lower_to_lookup(
    lowering: Lowering, op: Op, operand: Operand, function: Callable[[Array], Any]
) -> None:
    """Lower an operator that applies the real-valued `function` to `operand`."""
    input_quant, output_quant = get_quantization(operand), get_quantization(op.outputs[0])
    source = lowering.get_tensor(operand).broadcast(get_static_shape(op.outputs[0]))
    table = _create_lookup_table(op, input_quant, output_quant, function, get_output_stage(op))
    _add_lookup_task(lowering, source, table, lowering.create_tensor(op.outputs[0], source.order))


@register_rule("Relu", "Clip")
def _lower_clip(lowering: Lowering, op: Op) -> None:
    input_quant, output_quant = get_io_quantization(op, allow_raw=not op.quantized)
    limits = (
        (0, None)
        if op.type == "Relu"
        else (get_parameter(op, "min", 1), get_parameter(op, "max", 2))
    )
    low, high = (
        default if limit is None else np.asarray(limit).item()
        for limit, default in zip(limits, (-math.inf, math.inf), strict=True)
    )
    require(not math.isnan(low) and not math.isnan(high), "one of its limits is NaN")
    fused_range = op.activation or (-math.inf, math.inf)
    output = create_output_stage(op, output_quant, *np.clip([low, high], *fused_range))
    source = lowering.get_tensor(op.inputs[0])
    table = _create_lookup_table(op, input_quant, output_quant, np.asarray, output)
    _add_lookup_task(lowering, source, table, lowering.create_tensor(op.outputs[0], source.order))


def requantize_tensor(
    lowering: Lowering,
    op: Op,
    operand: Operand,
    source: Tensor,
    index: int = 0,
    out: Tensor | None = None,
) -> Tensor:
    """Return `source`, the values of `operand`, in the quantization of output `index`.

    The result is written to `out` if that is passed. Otherwise it may be `source` itself.
    """
    if operand.quant or op.outputs[index].quant:
        input_quant, output_quant = get_quantization(operand), get_quantization(op.outputs[index])
        if input_quant != output_quant or op.activation:
            table = _create_lookup_table(
                op, input_quant, output_quant, np.asarray, get_output_stage(op, index)
            )
            out = out or Tensor.allocate(source.shape, output_quant.dtype, source.order)
            return _add_lookup_task(lowering, source, table, out)
    return lowering.copy_tensor(source, out) if out else source


def _create_lookup_table(
    op: Op,
    input_quant: Quantization,
    output_quant: Quantization,
    function: Callable[[Array], Any],
    output: isa.Output,
) -> Tensor:
    """Return the lookup table: the quantized result for each input byte."""
    integers = np.arange(256, dtype=np.uint8).view(input_quant.dtype).astype(np.int64)
    centered = integers - input_quant.zero_point
    with np.errstate(all="ignore"):
        values = (centered.astype(np.float32) * np.float32(input_quant.scale)).astype(np.float64)
        exact = np.nan_to_num(function(values), nan=-math.inf, posinf=math.inf, neginf=-math.inf)
        results = tflite_kernels.compute_lookup_values(
            op, centered, input_quant, output_quant, exact.astype(np.float32)
        )
    return Tensor.from_constant(
        np.clip(results + output.zero, output.low, output.high), output_quant.dtype
    )


def _add_lookup_task(lowering: Lowering, source: Tensor, table: Tensor, out: Tensor) -> Tensor:
    add_elementwise_task(lowering, isa.Lookup(), [source], out, table)
    return out
