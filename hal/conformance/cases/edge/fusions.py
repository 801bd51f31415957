"""Float and integer graphs that resemble a pattern that optimizers fuse or eliminate."""

from __future__ import annotations

import numpy as np

from hal.conformance.case import CaseData
from hal.conformance.cases.edge.registry import parse_case, register_cases
from hal.descriptors import Array

_LAYER_NORM = """mean = ReduceMean(wide, axes) centered = Sub(wide, mean)
    squared = Pow(centered, two) variance = ReduceMean(squared, axes)
    shifted = Add(variance, epsilon) deviation = Sqrt(shifted)
    normalized = Div(centered, deviation) scaled = Mul(normalized, scale) y = Add(scaled, bias)"""


@register_cases("graph", "layer-norm", variants=["after-cast", "broadcast-scale"])
def build_decomposed_layer_norm(_: str, dtype: str, variant: str) -> CaseData:
    scale, bias = np.arange(1, 9, dtype=dtype).reshape(2, 4)
    rows = np.array([[1, 2, 4, 8], [-3, 0, 1, 5]], dtype)
    if variant == "after-cast":
        nodes, feeds = f"wide = Cast<to = 1>(x) {_LAYER_NORM}", [{"x": rows.astype(np.float16)}]
    else:  # The scale broadcasts a last dimension of size 1.
        nodes, feeds = _LAYER_NORM.replace("wide", "x"), [{"x": rows}, {"x": rows[:, :1].copy()}]

    def compute_expected(x: Array) -> Array:
        wide = x.astype(np.float64)
        deviation = np.sqrt(wide.var(1, keepdims=True) + 1e-5)
        return np.asarray((wide - wide.mean(1, keepdims=True)) / deviation * scale + bias, dtype)

    constants = {"axes": np.array([-1], np.int64), "scale": scale, "bias": bias}
    constants |= {"two": np.array(2, dtype), "epsilon": np.array(1e-5, dtype)}
    return parse_case(nodes, feeds, compute_expected, constants=constants, opset=18)


@register_cases("graph", "padded-conv-weights")
def build_padded_weights(_: str, dtype: str) -> CaseData:
    return parse_case(
        "padded = Pad(w, pads) y = Conv(x, padded)",
        {"x": np.arange(16, dtype=dtype).reshape(1, 1, 4, 4), "w": np.full((1, 1, 1, 1), 2, dtype)},
        lambda x, w: x[..., 1:3, 1:3] * w,
        constants={"pads": np.array([0, 0, 1, 1] * 2, np.int64)},
    )


@register_cases("graph", "gather-descending-range")
def build_reversing_gather(_: str, dtype: str) -> CaseData:
    return parse_case(
        """length = Size(x) start = Add(length, step)
        indices = Range(start, step, step) y = Gather(x, indices)""",
        [{"x": np.arange(length, dtype=dtype)} for length in (5, 2)],
        lambda x: x[::-1],
        constants={"step": np.int64(-1)},
    )


@register_cases("graph", "relu-clip", "float64 float16 int32")
def build_relu_clip(_: str, dtype: str) -> CaseData:
    return parse_case(
        "rectified = Relu(x) y = Clip(rectified, minimum, maximum)",
        {"x": np.array([-3, 0, 2, 9], dtype)},
        lambda x: x.clip(0, 6),
        constants={"minimum": np.array(-1, dtype), "maximum": np.array(6, dtype)},
    )


@register_cases("graph", "strided-slice-without-axes")
def build_strided_slice(_: str, dtype: str) -> CaseData:
    bounds = {"starts": 0, "ends": np.iinfo(np.int64).max, "steps": 2}
    return parse_case(
        'absolute = Abs(x) sliced = Slice(absolute, starts, ends, "", steps) y = Neg(sliced)',
        {"x": np.arange(1, 7, dtype=dtype)},
        lambda x: -x[::2],
        constants={name: np.array([value], np.int64) for name, value in bounds.items()},
    )


@register_cases("graph", "label-encoder-chain", "int64")
def build_label_encoder_chain(_: str, dtype: str) -> CaseData:
    return parse_case(
        """encoded = ai.onnx.ml.LabelEncoder<keys_int64s = [1, 2], values_int64s = [10, 20],
            default_tensor = int64[1] {30}>(x)
        y = ai.onnx.ml.LabelEncoder<keys_int64s = [10, 30], values_int64s = [100, 300],
            default_tensor = int64[1] {999}>(encoded)""",
        {"x": np.array([1, 2, 7], dtype)},
        lambda x: np.array([100, 999, 300], dtype),
    )
