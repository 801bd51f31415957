"""Tensors with a size of 0, and optional inputs with an empty name."""

from __future__ import annotations

import numpy as np

from hal.compare import Tolerance
from hal.conformance.case import CaseData
from hal.conformance.cases.edge.registry import parse_case, register_cases
from hal.descriptors import Array

_INNER_SIZES = {"static": [0], "dynamic": [4, 4, 4, 0, 3]}
"""The runs before the empty one leave nonzero values in reused buffers."""
_PRODUCT_NODES = {
    "ConvInteger": "y = ConvInteger(a, b, zero, zero)",
    "MatMulInteger": "y = MatMulInteger(a, b, zero, zero)",
    "QLinearConv": "y = QLinearConv(a, scale, zero, b, scale, zero, scale, zero)",
    "QLinearMatMul": "y = QLinearMatMul(a, scale, zero, b, scale, zero, scale, zero)",
}


def _build_product(
    operator: str, nodes: str, dtype: str, sizes: str, output_dtype: str
) -> CaseData:
    """The real values of `a` are 1 and those of `b` are 5, under the zero point 2."""
    is_convolution = "Conv" in operator
    feeds = [
        {
            "a": np.full((1, size, 2, 2) if is_convolution else (2, size), 3, dtype),
            "b": np.full((3, size, 1, 1) if is_convolution else (size, 3), 7, dtype),
        }
        for size in _INNER_SIZES[sizes]
    ]

    def compute_expected(a: Array, b: Array) -> Array:
        total = 5 * a.shape[1] + (2 if output_dtype == dtype else 0)
        return np.full((1, 3, 2, 2) if is_convolution else (2, 3), total, output_dtype)

    constants = {"scale": np.float32(1), "zero": np.array(2, dtype)}
    return parse_case(nodes, feeds, compute_expected, constants=constants, tolerance=Tolerance())


@register_cases(" ".join(_PRODUCT_NODES), "empty-reduction", "uint8 int8", list(_INNER_SIZES))
def build_integer_product(operator: str, dtype: str, sizes: str) -> CaseData:
    output_dtype = "int32" if "Integer" in operator else dtype
    return _build_product(operator, _PRODUCT_NODES[operator], dtype, sizes, output_dtype)


@register_cases(
    "graph",
    "empty-reduction",
    "uint8 int8",
    [
        f"{operator}-{output}-{sizes}"
        for operator in ("Conv", "Gemm", "MatMul")
        for output in ("quantized", "float")
        for sizes in _INNER_SIZES
    ],
)
def build_quantized_product(_: str, dtype: str, variant: str) -> CaseData:
    operator, output, sizes = variant.split("-")
    nodes = "left = DequantizeLinear(a, scale, zero) right = DequantizeLinear(b, scale, zero) "
    if output == "float":
        return _build_product(
            operator, f"{nodes} y = {operator}(left, right)", dtype, sizes, "float32"
        )
    nodes += f"product = {operator}(left, right) y = QuantizeLinear(product, scale, zero)"
    return _build_product(operator, nodes, dtype, sizes, dtype)


@register_cases("Flatten", "empty-batch", variants=["0", "1", "2", "-1"])
def build_empty_flatten(_: str, dtype: str, axis: str) -> CaseData:
    shape = {"0": (1, 0), "1": (0, 6), "2": (0, 3), "-1": (0, 3)}[axis]
    feed = {"x": np.zeros((0, 2, 3), dtype)}
    return parse_case(f"y = Flatten<axis = {axis}>(x)", feed, lambda x: x.reshape(shape))


@register_cases("Unique", "empty-rows", variants=["static", "dynamic"])
def build_unique_empty_rows(_: str, dtype: str, sizes: str) -> CaseData:
    """All three rows are equal, at any width."""
    feeds = [{"x": np.ones((3, width), dtype)} for width in ([0] if sizes == "static" else [2, 0])]
    return parse_case(
        "y, indices, inverse, counts = Unique<axis = 0>(x)",
        feeds,
        lambda x: (x[:1], np.zeros(1, np.int64), np.zeros(3, np.int64), np.full(1, 3, np.int64)),
        outputs="y, indices, inverse, counts",
    )


_OMITTED_INPUTS = {
    "Clip": ('Clip(x, "", "")', 1),
    "Conv": ('Conv(x, kernel, "")', 2),
    "ConvTranspose": ('ConvTranspose(x, kernel, "")', 2),
    "Dropout": ('Dropout(x, "", "")', 1),
    "Gemm": ('Gemm(x, matrix, "")', 2),
    "Pad": ('Pad(x, pads, "")', 1),
    "ReduceSum": ('ReduceSum<noop_with_empty_axes = 1>(x, "")', 1),
    "Resize": ('Resize(x, "", scales, "")', 1),
    "Slice": ('Slice(x, starts, ends, "", "")', 1),
}
"""A node whose last inputs have empty names, and the factor by which it multiplies `x`."""


@register_cases(" ".join(_OMITTED_INPUTS), "empty-input-name")
def build_omitted_input(operator: str, dtype: str) -> CaseData:
    node, factor = _OMITTED_INPUTS[operator]
    constants = {
        "kernel": np.full((1, 1, 1, 1), 2, dtype),
        "matrix": 2 * np.eye(2, dtype=dtype),
        "pads": np.zeros(8, np.int64),
        "scales": np.ones(4, np.float32),
        "starts": np.zeros(1, np.int64),
        "ends": np.ones(1, np.int64),
    }
    x = np.arange(4, dtype=dtype).reshape((2, 2) if operator == "Gemm" else (1, 1, 2, 2))
    used_constants = {name: value for name, value in constants.items() if name in node}
    return parse_case(f"y = {node}", {"x": x}, lambda x: x * factor, constants=used_constants)
