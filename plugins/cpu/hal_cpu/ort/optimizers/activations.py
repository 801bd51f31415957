"""Preconditions of the optimizers that fuse GELU and SiLU."""

import math
from typing import Any

import onnx_ir as ir

from hal_cpu.ort.optimizers.graph_index import GraphIndex
from hal_cpu.ort.optimizers.matching import (
    Pattern,
    get_rank,
    get_size,
    has_dtype,
    match_pattern,
    skip_copies,
)
from hal_cpu.ort.optimizers.precondition import Precondition

_FLOAT_TYPES = ir.DataType.FLOAT, ir.DataType.FLOAT16
_CUBIC_COEFFICIENT, _TANH_COEFFICIENT = 0.044715, math.sqrt(2 / math.pi)
_CUBIC_TERM = "Mul", ("Pow", "x", 3.0), _CUBIC_COEFFICIENT
_QUADRATIC_TERM = "Mul", ("Mul", "x", _CUBIC_COEFFICIENT), "x"
_GATES: tuple[Pattern, ...] = (
    ("Erf", ("Div", "x", math.sqrt(2))),
    ("Tanh", ("Mul", ("Add", "x", _CUBIC_TERM), _TANH_COEFFICIENT)),
    ("Tanh", ("Mul", ("Mul", "x", _TANH_COEFFICIENT), ("Add", _QUADRATIC_TERM, 1.0))),
)
"""GELU is `0.5 * x * (1 + gate)`."""


def _match_gelu_input(gate: Any) -> Any:
    matches = (match_pattern(gate.outputs[0], pattern) for pattern in _GATES)
    return next((match["x"] for match in matches if match), None)


def _is_exact_gelu(index: GraphIndex, gate: Any) -> bool:
    """Return whether GELU fusion is safe around `gate`, an Erf or Tanh node.

    The whole formula must have one float input, of rank 1 or more, and the right constants.
    """
    path = ("Div",) if gate.op_type == "Erf" else ("Mul", "Add")
    products = [
        mul
        for add, _ in index.find_uses(gate.outputs[0], "Add")
        for mul, _ in index.find_uses(add.outputs[0], "Mul")
    ]
    if not products or not index.has_ancestors(gate, *path):
        return True
    x = _match_gelu_input(gate)
    if x is None or get_rank(x) == 0 or not has_dtype(gate, *_FLOAT_TYPES):
        return False
    patterns = [("Mul", ("Add", "gate", 1.0), other) for other in ("x", 0.5, ("Mul", "x", 0.5))]
    return all(
        any(match_pattern(mul.outputs[0], p, x=x, gate=gate.outputs[0]) for p in patterns)
        for mul in products
    )


def _has_exact_bias(index: GraphIndex, node: Any) -> bool:
    """Return whether an Add before the GELU at `node` can be fused as its bias.

    A vector must be as long as the last axis of the other operand.
    """
    x = _match_gelu_input(node) if node.op_type in ("Erf", "Tanh") else node.inputs[0]
    return all(
        has_dtype(add) and get_size(add.inputs[0], -1) == get_size(add.inputs[1], -1) is not None
        for add in index.find_producers(x, "Add")
        if any(get_rank(operand) in (None, 1) for operand in add.inputs)
    )


def _is_exact_silu(index: GraphIndex, sigmoid: Any) -> bool:
    """Return whether SiLU fusion is safe around `sigmoid`.

    In `x * Sigmoid(alpha * x)`, `x` must be float and `alpha` must not add axes to it.
    """
    if not index.find_uses(sigmoid.outputs[0], "Mul"):
        return True
    return has_dtype(sigmoid, *_FLOAT_TYPES) and all(
        get_rank(alpha) in (0, None) or get_rank(skip_copies(x)) != 0
        for mul in index.find_producers(sigmoid.inputs[0], "Mul")
        for x, alpha in (mul.inputs, mul.inputs[::-1])
        if index.is_foldable(alpha)
    )


PRECONDITIONS = (
    Precondition(("GeluFusionL1", "GeluFusionL2"), ("Erf",), _is_exact_gelu),
    Precondition(("FastGeluFusion",), ("Tanh",), _is_exact_gelu),
    Precondition(("BiasGeluFusion",), ("Erf", "FastGelu", "Gelu", "Tanh"), _has_exact_bias),
    Precondition(("QuickGeluFusion",), ("Sigmoid",), _is_exact_silu),
)
