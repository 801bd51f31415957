"""Gelu, BiasGelu, FastGelu and QuickGelu."""

import math

import onnx_ir as ir

from hal.graph.contrib.builder import ExpansionBuilder
from hal.graph.contrib.definition import ContribOperator, infer_like_first_input

_GELU_OPSET = 20


def _expand_gelu(builder: ExpansionBuilder) -> list[ir.Value]:
    x = builder.add_bias(builder.widen(builder.inputs["X"]))
    is_approximate = builder.node.op_type == "FastGelu"
    if builder.opset >= _GELU_OPSET:
        return [builder.add("Gelu", x, approximate="tanh" if is_approximate else "none")]
    if is_approximate:
        factor = builder.add("Add", builder.add("Mul", builder.add("Mul", x, x), 0.044715), 1.0)
        scaled = builder.add("Mul", x, math.sqrt(2 / math.pi))
        gate = builder.add("Tanh", builder.add("Mul", scaled, factor))
    else:
        gate = builder.add("Erf", builder.add("Mul", x, math.sqrt(0.5)))
    return [builder.add("Mul", builder.add("Mul", x, 0.5), builder.add("Add", gate, 1.0))]


def _expand_quick_gelu(builder: ExpansionBuilder) -> list[ir.Value]:
    x = builder.widen(builder.inputs["X"])
    scaled = builder.add("Mul", x, float(builder.attrs.get("alpha", 1.702)))
    return [builder.add("Mul", x, builder.add("Sigmoid", scaled))]


OPERATORS = (
    ContribOperator("Gelu", "X", "", infer_like_first_input, _expand_gelu),
    ContribOperator("BiasGelu", "X bias", "", infer_like_first_input, _expand_gelu),
    ContribOperator("FastGelu", "X bias?", "", infer_like_first_input, _expand_gelu),
    ContribOperator("QuickGelu", "X", "alpha", infer_like_first_input, _expand_quick_gelu),
)
