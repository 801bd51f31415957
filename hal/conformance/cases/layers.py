"""Matrix products, normalizations and recurrent layers."""

from __future__ import annotations

from typing import Any

import onnx_ir as ir

from hal.conformance.case_builder import DYNAMIC, CaseBuilder, Shape
from hal.conformance.cases.family import register_family
from hal.conformance.distributions import Normal, Uniform
from hal.descriptors import is_float

_MATMUL_SHAPES: tuple[tuple[Shape, Shape], ...] = (
    ((5, 7), (7, 3)),
    ((DYNAMIC, 9, 16), (16, 32)),
    ((67, 131), (131, 69)),
    ((1, 259), (259, 130)),
    ((2, 3, 17, 8), (2, 3, 8, 17)),
    ((2, 1, 4, 5), (3, 5, 6)),
    ((4, 5), (3, 5, 2)),
    ((7,), (2, 7, 3)),
    ((3, 4, 7), (7,)),
    ((33,), (33,)),
    ((130, 1), (1, 130)),
    ((0, 4), (4, 3)),
    ((3, 0), (0, 2)),
    ((128, 64), (64, 128)),
)


@register_family("matmul", "MatMul", float32=28, float16=3, float64=1, int32=2, int64=1)
def build_matmul(case: CaseBuilder) -> None:
    case.choose_opset()
    left_shape, right_shape = _MATMUL_SHAPES[case.index % len(_MATMUL_SHAPES)]
    distribution = Uniform(-1, 2) if is_float(case.dtype) else None
    x = case.add_input(left_shape, distribution)
    case.add("MatMul", x, case.add_operand(right_shape, distribution))


@register_family("large_matmul", "MatMul", kind="large", float32=2)
def build_large_matmul(case: CaseBuilder) -> None:
    rows, depth, columns = ((259, 300, 261), (2, 70_001, 3))[case.index]
    x = case.add_input((rows, depth), Uniform(-1, 2))
    case.add("MatMul", x, case.add_weight((depth, columns), Uniform(-1, 2)))


@register_family("gemm", "Gemm", float32=24, float16=2, float64=1)
def build_gemm(case: CaseBuilder) -> None:
    case.choose_opset()
    rows, depth, columns = case.choose((1, 64, 10), (5, 7, 3), (67, 33, 70), (6, 6, 6))
    transpose_a, transpose_b = case.choose(None, None, 1), case.choose(None, 1)
    bias_shape = case.choose((columns,), (columns,), (rows, 1), (rows, columns), (), None)
    x = case.add_input((depth, rows) if transpose_a else (rows, depth))
    case.add(
        "Gemm",
        x,
        case.add_operand((columns, depth) if transpose_b else (depth, columns)),
        None if bias_shape is None else case.add_operand(bias_shape),
        transA=transpose_a,
        transB=transpose_b,
        alpha=case.choose(None, None, 0.5),
        beta=case.choose(None, None, -1.5, 0.0),
    )


@register_family("einsum", "Einsum", float32=6)
def build_einsum(case: CaseBuilder) -> None:
    equation = case.choose(
        "ij,jk->ik", "bhid,bhjd->bhij", "ijk->kj", "ii->i", "bi,bj", "bij,j,bik->bk"
    )
    sizes = dict(zip("bdhijk", (2, 8, 3, 5, 7, 4), strict=True))
    terms = equation.partition("->")[0].split(",")
    case.add(
        "Einsum",
        *(case.add_input([sizes[letter] for letter in term]) for term in terms),
        equation=equation,
    )


def _choose_epsilon(case: CaseBuilder) -> float | None:
    return case.choose(None, 1e-12, 0.1)


@register_family("batch_normalization", "BatchNormalization", float32=8, float16=1)
def build_batch_normalization(case: CaseBuilder) -> None:
    case.choose_opset()
    shape = case.choose((5, 7, 9), (19,), (16, 33), (3, 2, 3, 4))
    x, parameter_shape = case.add_input((case.choose_batch_size(), *shape)), shape[:1]
    scale, bias, mean = (case.add_weight(parameter_shape) for _ in range(3))
    variance = case.add_weight(parameter_shape, Uniform(0.1, 2))
    attributes: dict[str, Any] = {
        "epsilon": _choose_epsilon(case),
        "momentum": case.choose(None, 0.5),
    }
    case.add(case.op_type, x, scale, bias, mean, variance, **attributes)


@register_family("channel_normalization", "InstanceNormalization", float32=6, float16=1)
@register_family("channel_normalization", "GroupNormalization", float32=6)
def build_channel_normalization(case: CaseBuilder) -> None:
    x = case.add_input(
        (case.choose_batch_size(), 6, *case.choose((7, 9), (33,), (37, 31))), Uniform(-1, 3)
    )
    group_count = case.choose(1, 2, 6) if case.op_type == "GroupNormalization" else None
    scale, bias = case.add_weight((6,)), case.add_weight((6,))
    case.add(case.op_type, x, scale, bias, epsilon=_choose_epsilon(case), num_groups=group_count)


@register_family(
    "layer_normalization", "LayerNormalization RMSNormalization", float32=12, float16=2
)
def build_layer_normalization(case: CaseBuilder) -> None:
    case.choose_opset(17 if case.op_type == "LayerNormalization" else 23)
    shape, axis = case.choose(((5, 384), None), ((3, 4, 7), 2), ((2, 1031), -1), ((3, 5, 6), -3))
    normalized_shape = shape[-1:] if axis is None else (0, *shape)[axis:]
    inputs: list[ir.Value | None] = [
        case.add_input((case.choose_batch_size(), *shape), Uniform(-1, 3)),
        case.add_operand(normalized_shape),
    ]
    output_count = 1
    if case.op_type == "LayerNormalization":
        inputs.append(case.add_weight(normalized_shape) if case.choose(True, True, False) else None)
        output_count = case.choose(1, 1, 1, 3)
    case.add_multi_output(
        case.op_type, output_count, *inputs, axis=axis, epsilon=_choose_epsilon(case)
    )


@register_family("lp_normalization", "LpNormalization", float32=4)
def build_lp_normalization(case: CaseBuilder) -> None:
    x = case.add_input((case.choose_batch_size(), 5, 33))
    case.add(case.op_type, x, axis=case.choose(None, 1), p=case.choose(None, 1))


@register_family("lrn", "LRN", float32=4)
def build_lrn(case: CaseBuilder) -> None:
    attributes = {
        "alpha": case.choose(None, 0.5),
        "beta": case.choose(None, 0.5),
        "bias": case.choose(None, 2.0),
    }
    x = case.add_input((case.choose_batch_size(), 7, 5, 3))
    case.add(case.op_type, x, size=case.choose(3, 5, 1, 4), **attributes)


@register_family("stft", "STFT", float32=4)
def build_stft(case: CaseBuilder) -> None:
    onesided, size = case.choose(None, 0), case.choose(16, 20)
    signal = case.add_input((2, 100, 1 if onesided is None else case.choose(1, 2)))
    window = case.add_weight((size,), Uniform(0, 1)) if case.choose(True, False) else None
    case.add("STFT", signal, case.constant(7), window, case.constant(size), onesided=onesided)


@register_family("recurrent", "GRU LSTM RNN", float32=16)
def build_recurrent_layer(case: CaseBuilder) -> None:
    case.choose_opset(14)
    gate_count, activation_count = {"RNN": (1, 1), "GRU": (3, 2), "LSTM": (4, 3)}[case.op_type]
    direction = case.choose(None, "reverse", "bidirectional")
    layout = case.choose(None, None, None, 1)
    direction_count = 2 if direction == "bidirectional" else 1
    step_count, batch_size, input_size, hidden_size = 5, 3, 6, case.choose(4, 17)
    gate_size, distribution = gate_count * hidden_size, Normal(0.3)
    state_shape = (
        (batch_size, direction_count, hidden_size)
        if layout
        else (direction_count, batch_size, hidden_size)
    )
    inputs = [
        case.add_input(
            (batch_size, step_count, input_size) if layout else (step_count, batch_size, input_size)
        ),
        case.add_weight((direction_count, gate_size, input_size), distribution),
        case.add_weight((direction_count, gate_size, hidden_size), distribution),
        case.add_weight((direction_count, 2 * gate_size), distribution)
        if case.choose(1, 1, 0)
        else None,
        case.constant([5, 2, 4], "int32") if case.choose(0, 0, 1) else None,
        case.add_input(state_shape, distribution) if case.choose(0, 1) else None,
    ]
    attributes: dict[str, Any] = {
        "direction": direction,
        "layout": layout,
        "clip": case.choose(None, None, 0.7),
    }
    if case.choose(0, 0, 0, 1):
        names = ["HardSigmoid", "Softsign", "Tanh"][:activation_count] * direction_count
        attributes |= {
            "activations": names,
            "activation_alpha": [0.3] * direction_count,
            "activation_beta": [0.4] * direction_count,
        }
    if case.op_type == "GRU":
        attributes["linear_before_reset"] = case.choose(None, 1)
    if case.op_type == "LSTM":
        inputs.append(case.add_input(state_shape, distribution) if inputs[-1] else None)
        inputs.append(
            case.add_weight((direction_count, 3 * hidden_size), distribution)
            if case.choose(0, 0, 1)
            else None
        )
        attributes["input_forget"] = case.choose(None, None, None, 1)
    output_count = 3 if case.op_type == "LSTM" else 2
    case.add_multi_output(
        case.op_type, output_count, *inputs, hidden_size=hidden_size, **attributes
    )
