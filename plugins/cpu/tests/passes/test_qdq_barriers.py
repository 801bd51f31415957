"""QDQ groups that ONNX Runtime's optimizers would miscompile, compared with onnx's evaluator."""

import ml_dtypes
import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

import hal
from tests.fakes import parse_model

RNG = np.random.default_rng(0)
X = RNG.integers(0, 256, (4, 4), np.uint8)
WEIGHTS = {
    "w": RNG.integers(-60, 60, (4, 4), np.int8),
    "b": RNG.integers(-900, 900, 4, np.int32),
    "scale": np.float32(0.031),
    "w_scale": np.float32(0.013),
    "b_scale": np.float32(0.031) * np.float32(0.013),
    "y_scale": np.float32(0.11),
    "negative": np.float32(-0.031),
    "scales": np.float32([0.011, 0.023, 0.037, 0.005]),
    "step": np.float32(1 / 256),
    "zero": np.uint8(120),
    "zeros": np.uint8([120] * 4),
    "lowest": np.uint8(0),
    "w_zeros": np.int8([0, 1, -2, 3]),
    "w_zero": np.int8(0),
    "w_zeros_equal": np.int8([0] * 4),
    "nibble": np.array(0, ml_dtypes.int4),
    "image": np.int64([1, 4, 2, 2]),
    "kernel": np.int64([4, 4, 1, 1]),
    "column": np.int64([16, 1]),
    "first": np.int64([0]),
    "thousand": np.int32(1000),
}
INPUT = "d = DequantizeLinear(x, scale, zero) "
OUTPUT = " q = QuantizeLinear(r, y_scale, zero)  y = DequantizeLinear(q, y_scale, zero)"
PARAMETERS = "dw = DequantizeLinear(w, w_scale, w_zero)  db = DequantizeLinear(b, b_scale) "
GEMM = INPUT + PARAMETERS + "r = Gemm(d, dw, db)" + OUTPUT
MATMUL = INPUT + PARAMETERS + "m = MatMul(d, dw)  r = Add(m, db)" + OUTPUT
CONV = """i = Reshape(x, image)  k = Reshape(w, kernel)  d = DequantizeLinear(i, scale, zero)
    dw = DequantizeLinear(k, w_scale, w_zero)  db = DequantizeLinear(b, b_scale)  r = Conv(d, dw, db)"""
CONV += OUTPUT
PRODUCTS = {"Gemm": GEMM, "MatMul": MATMUL, "Conv": CONV}
NEGATIVE = "d = DequantizeLinear(x, negative, zero) "
CASES = {
    **{
        f"{op_type}: {name}": nodes.replace(old, new)
        for op_type, nodes in PRODUCTS.items()
        for name, (old, new) in {
            "another bias scale": ("(b, b_scale)", "(b, w_scale)"),
            "per-axis activations": (", scale, zero)", ", scales, zeros)"),
            "per-axis outputs": ("y_scale, zero)", "scales, zeros)"),
        }.items()
    },
    "Gemm: scales along the inner axis": GEMM.replace("(w, w_scale, w_zero)", "<axis = 0>(w, scales, w_zeros)"),
    "Gemm: alpha with a bias": GEMM.replace("Gemm", "Gemm<alpha = 0.5>"),
    "MatMul: scales along the inner axis": INPUT + "dw = DequantizeLinear<axis = 0>(w, scales, w_zeros)  y = MatMul(d, dw)",
    "MatMul: transposed scales": INPUT + "dw = DequantizeLinear(w, scales, w_zeros)  t = Transpose(dw)  y = MatMul(d, t)",
    "Conv: scales along the inner axis": CONV.replace("(k, w_scale, w_zero)", "(k, scales, w_zeros_equal)").replace(", db)", ")"),
    "Conv: a zero point per channel": CONV.replace("(k, w_scale, w_zero)", "<axis = 0>(k, scales, w_zeros)").replace(", db)", ")"),
    "ArgMax: a negative scale": NEGATIVE + "y = ArgMax(d)",
    "ReduceMin: a negative scale": NEGATIVE + "r = ReduceMin(d, first)  y = QuantizeLinear(r, negative, zero)",
    "MaxPool: a negative scale": NEGATIVE + "i = Reshape(d, image)  y = MaxPool<kernel_shape = [2, 2]>(i)",
    "Relu: a negative scale": INPUT + "s = Sin(d)  r = Relu(s)  y = QuantizeLinear(r, negative, lowest)",
    "Relu: int4": INPUT + "s = Sin(d)  r = Relu(s)  q = QuantizeLinear(r, y_scale, nibble)  y = DequantizeLinear(q, y_scale, nibble)",
    "Abs: a zero point": INPUT + "r = Abs(d)  y = QuantizeLinear(r, scale, zero)",
    "Reshape: int32": "i = Cast<to = 6>(x)  m = Mul(i, thousand)  d = DequantizeLinear(m, scale)  y = Reshape(d, column)",
    "Softmax: a scale that is not 1/n": INPUT + "r = Softmax(d)" + OUTPUT.replace("y_scale", "w_scale"),
    "Softmax: one element": INPUT + "c = Reshape(d, column)  r = Softmax(c)  y = QuantizeLinear(r, step, lowest)",
    "If: a value that is also transposed and quantized": INPUT
    + """s = Sin(d)  t = Transpose<perm = [1, 0]>(s)  q = QuantizeLinear(t, scales, zeros)
    m = ReduceMax<keepdims = 0>(q)  c = Cast<to = 9>(m)
    y = If(c) <then_branch = a () => (n) { n = Neg(s) }, else_branch = b () => (p) { p = Abs(s) }>""",
    "If: a captured value": INPUT
    + """u = Unsqueeze(d, first)  m = ReduceMax<keepdims = 0>(x)  c = Cast<to = 9>(m)
    y = If(c) <then_branch = a () => (n) { n = Neg(u) }, else_branch = b () => (p) { p = Abs(u) }>""",
}  # fmt: skip


def build_model(nodes, **weights):
    return parse_model(f"g (uint8[4, 4] x) => (y) {{ {nodes} }}", 21, **WEIGHTS | weights)


def compile_and_check(proto):
    """Check the result of the cpu backend, and return the operator types that it runs."""
    (expected,) = ReferenceEvaluator(proto).run(["y"], {"x": X})
    compiled = hal.compile(proto, backends="cpu")
    np.testing.assert_allclose(compiled.run(X)["y"], expected, atol=1e-4, strict=True)
    assert not compiled.plan.notes, "the preconditions should have prevented the retry"
    return [node.type for node in compiled.profile(X, runs=1).nodes]


@pytest.mark.parametrize("case", CASES)
def test_unfusible_group_matches_reference(case):
    compile_and_check(build_model(CASES[case]))


@pytest.mark.parametrize(("nodes", "fused_type"), [(GEMM, "QGemm"), (CONV, "QLinearConv")])
def test_unfusible_group_leaves_the_other_groups_fused(nodes, fused_type):
    tail = """ n = DequantizeLinear(q, negative, zero)  a = ArgMax(n)  f = Cast<to = 1>(a)
        y = Add(fused, f)"""
    assert fused_type in compile_and_check(build_model(nodes.replace(" y =", " fused =") + tail))


@pytest.mark.parametrize(("tiny_scale", "is_fused"), [(1e-8, True), (0.013, False)])
@pytest.mark.parametrize("limit", [2**31 - 1, -(2**31)])
def test_bias_at_the_limit_of_int32_does_not_wrap_around(limit, tiny_scale, is_fused):
    scales = np.float32([tiny_scale, 0.013, 0.013, 0.013])
    nodes = GEMM.replace("(b, b_scale)", "<axis = 0>(b, b_scale)")
    weights = {"w_scale": scales, "b_scale": WEIGHTS["scale"] * scales, "w_zero": np.int8([0] * 4)}
    proto = build_model(nodes, b=np.int32([limit, 1, 2, 3]), **weights)
    assert ("QGemm" in compile_and_check(proto)) == is_fused


def test_plan_notes_int8_activations_in_matmul_nbits():
    proto = parse_model(
        """g (float[1, 32] x) => (float[1, 1] y) { [head] y = com.microsoft.MatMulNBits
        <K = 32, N = 1, bits = 4, block_size = 32, accuracy_level = 4>(x, w, scales) }""",
        domains=', "com.microsoft": 1',
        w=np.zeros((1, 1, 16), np.uint8),
        scales=np.ones(1, np.float32),
    )
    (note,) = hal.compile(proto, backends="cpu").plan.notes
    assert "accuracy_level=4" in note and "int8" in note and "head" in note
