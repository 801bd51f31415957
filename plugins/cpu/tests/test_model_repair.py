"""Models with subgraphs, which ONNX Runtime's optimizers would leave invalid."""

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

import hal
from tests.fakes import parse_model

RNG = np.random.default_rng(0)
BRANCHES = """inner = If(c) <then_branch = a () => (t) { %s }, else_branch = b () => (e) { e = Neg(x) }>
    y = Add(outer, inner)"""
CASES = {
    "widened inside and outside": ("float16", "outer = Sin(x)", "s = Cos(x)  t = MatMul(s, w)"),
    "reordered inside and outside": (
        "float",
        "p = Conv(x, w)  outer = Conv(p, w)",
        "t = MaxPool<kernel_shape = [1, 1]>(outer)",
    ),
    "a round trip that is captured": (
        "float16",
        "wide = Cast<to = 1>(x)  back = Cast<to = 10>(wide)  outer = Sin(x)",
        "t = Cos(back)",
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_model_with_subgraph_matches_reference(case):
    onnx_type, outer_nodes, inner_nodes = CASES[case]
    dtype = {"float": "float32"}.get(onnx_type, onnx_type)
    x = RNG.standard_normal((16, 16, 1, 1)).astype(dtype)
    text = f"g ({onnx_type}[16, 16, 1, 1] x, bool c) => (y) {{ {outer_nodes}  {BRANCHES % inner_nodes} }}"
    proto, inputs = parse_model(text, w=x[::-1] / 4), {"x": x, "c": np.array(True)}
    (expected,) = ReferenceEvaluator(proto).run(None, inputs)
    y = hal.compile(proto, backends="cpu").run(inputs)["y"]
    np.testing.assert_allclose(y, expected, atol=5e-3, strict=True)
