"""Conversion between opsets, and expansion of function bodies."""

import numpy as np
import pytest

import hal
from hal.graph.opset_conversion import convert_to_opset
from tests.fakes import FakePlugin, parse_model


def test_expanded_celu_preserves_a_scalar_shape(register):
    register(FakePlugin(supported_ops=lambda op: op.type != "Celu"))
    celu = parse_model("g (float x) => (float y) { y = Celu<alpha=2.0>(x) }", 13)
    with hal.compile(celu, backends=["fake"]) as compiled:
        y = compiled.run(np.float32(-2))["y"]
    np.testing.assert_allclose(y, np.float32(2 * np.expm1(-1)), rtol=1e-6, strict=True)


def test_expansion_selects_a_body_within_the_backend_opsets(register):
    register(FakePlugin(supported_ops={"Softplus", "Tanh", "Mul"}, opsets=(13, 22)))
    mish = parse_model("g (float[2] x) => (float[2] y) { y = Mish(x) }", 29)
    assert hal.explain(mish, backends=["fake"]).backends == ["fake"]


@pytest.mark.parametrize(("dtype", "is_convertible"), [("float", True), ("bfloat16", False)])
def test_conversion_fails_for_a_type_that_the_target_opset_lacks(dtype, is_convertible):
    graph = hal.load(parse_model(f"g ({dtype}[2] x) => ({dtype}[2] y) {{ y = Sin(x) }}", 22)).ir
    converted = convert_to_opset(graph, 21)
    if is_convertible:
        assert converted.opset_imports[""] == 21
    else:
        assert "cannot be converted" in converted.reason
    assert graph.opset_imports[""] == 22


def test_conversion_preserves_semantics_that_the_schema_changed():
    old = hal.load(
        parse_model("g (float[2, 3, 4] x) => (float[2, 3, 4] y) { y = Softmax(x) }", 11)
    ).ir
    with hal.compile(convert_to_opset(old, 13), backends=["reference"]) as compiled:
        np.testing.assert_allclose(compiled.run(np.zeros((2, 3, 4), np.float32))["y"], 1 / 12)


@pytest.mark.parametrize(
    ("opset", "node"),
    [
        (10, "Resize(x, down)"),
        (10, "Resize(x, up)"),
        (18, "GroupNormalization<num_groups=2>(x, two, two)"),
    ],
)
def test_conversion_preserves_the_result_or_is_declined(register, opset, node):
    register(FakePlugin(opsets=(21, 21)))
    weights = {"down": [1, 1, 0.6, 0.6], "up": [1, 1, 1.5, 2], "two": [0.5, 2]}
    used_weights = {name: np.float32(values) for name, values in weights.items() if name in node}
    proto = parse_model(
        f"g (float[1, 4, 5, 6] x) => (float[] y) {{ y = {node} }}", opset, **used_weights
    )
    x = np.arange(120, dtype=np.float32).reshape(1, 4, 5, 6)
    actual, expected = (hal.compile(proto, backends=b).run(x)["y"] for b in ("fake,cpu", "cpu"))
    np.testing.assert_allclose(actual, expected, atol=1e-5)


@pytest.mark.parametrize("opset", [13, 29])
def test_opset_invariant_node_is_not_reported_as_converted(register, opset):
    register(FakePlugin(opsets=(21, 21)))
    proto = parse_model(
        "g (float[2, 3] x) => (float[3, 2] y) { a = Add(x, x) y = Transpose(a) }", opset
    )
    plan = hal.explain(proto, backends="fake")
    assert (plan.backends, list(plan.rewrites)) == (["fake"], [])
