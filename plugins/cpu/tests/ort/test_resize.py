"""Resize runs on cpu along any axes, also between Transposes."""

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

import hal
from tests.fakes import parse_model

X = np.random.default_rng(0).standard_normal((2, 4, 6, 4), np.float32)


@pytest.mark.parametrize("mode", ["linear", "cubic"])
@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 3, 1, 2), (0, 2, 3, 1)])
@pytest.mark.parametrize("scales", [(1, 1, 0.5, 0.5), (1, 0.5, 0.5, 1), (2, 1, 1, 1.5)])
@pytest.mark.parametrize("uses_sizes", [False, True])
def test_resize_between_transposes_matches_reference(mode, order, scales, uses_sizes):
    sizes = np.multiply(X.transpose(order).shape, scales).astype(np.int64)
    text = f"""g (float[{2 if uses_sizes else "N"}, 4, 6, 4] x) => (y) {{
        a = Transpose<perm = {list(order)}>(x)
        b = Resize<mode = "{mode}">(a, , {", " * uses_sizes} amounts)
        y = Transpose<perm = {np.argsort(order).tolist()}>(b)
    }}"""
    proto = parse_model(text, 19, amounts=sizes if uses_sizes else np.float32(scales))
    (expected,) = ReferenceEvaluator(proto).run(None, {"x": X})
    with hal.compile(proto, backends=["cpu"]) as compiled:
        np.testing.assert_allclose(compiled.run(X)["y"], expected, atol=1e-5, strict=True)


def test_form_without_a_rewrite_is_declined_before_it_runs():
    text = """g (uint8[2, 3, 4, 4] x) => (y) { y = Resize<mode = "linear">(x, , , sizes) }"""
    plan = hal.explain(parse_model(text, 19, sizes=np.int64([4, 3, 4, 4])), backends=["cpu"])
    assert "no linear Resize along these axes" in plan.declined[0].reason
