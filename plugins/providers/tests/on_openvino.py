"""Tests that test_own_build.py runs in an environment with OpenVINO on the CPU."""

import numpy as np
import pytest

import hal
import hal.conformance
from tests.fakes import DIGITS, ROOT, parse_model


@pytest.mark.parametrize(
    ("dtype", "value", "operator", "compute_expected"),
    [
        ("int64", 2**33 + 1, "Add(x, x)", lambda x: x + x),
        ("int64", 2**33 + 1, "Concat<axis=0>(x, x)", lambda x: np.concatenate([x, x])),
        ("uint32", 2**31 + 1, "Max(x, three)", lambda x: x),
        ("int32", 2**29 + 3, "Div(x, three)", lambda x: x // 3),
        ("int32", 2**24 + 1, "ReduceMax(x)", lambda x: x[:1]),
    ],
)
def test_integers_are_not_narrowed(dtype, value, operator, compute_expected):
    text = f"g ({dtype}[2] x) => ({dtype}[?] y) {{ y = {operator} }}"
    graph, x = parse_model(text, three=np.array(3, dtype)), np.array([value, 7], dtype)
    compiled = hal.compile(graph, backends=["openvino", "cpu"])
    np.testing.assert_array_equal(compiled.run(x)["y"], compute_expected(x))


def test_indices_and_size_arithmetic_stay_on_the_provider():
    text = """g (int64[B, S] x) => (float[?, ?] y) {
        e = Gather(table, x) s = Shape(e) b = Gather(s, zero) n = Gather(s, one) p = Mul(b, n)
        t = Concat<axis=0>(p, trailing) y = Reshape(e, t)
    }"""
    table, x = np.arange(12, dtype=np.float32).reshape(3, 4), np.int64([[2, 0], [1, 1]])
    graph = parse_model(text, table=table, zero=[0], one=[1], trailing=[-1])
    actual = hal.compile(graph, backends=["openvino"]).run(x)["y"]
    np.testing.assert_array_equal(actual, table[x.ravel()])


def test_size_that_float32_cannot_hold_runs_on_the_fallback():
    text = "g (uint8[N] x) => (int64[1] y) { s = Shape(x) y = Div(s, three) }"
    compiled = hal.compile(parse_model(text, three=[3]), backends=["openvino", "cpu"])
    assert compiled.run(np.zeros(9, np.uint8))["y"] == 3
    with pytest.warns(hal.HalWarning, match="sizes up to"):
        assert compiled.run(np.zeros(2**25 + 3, np.uint8))["y"] == (2**25 + 3) // 3


def test_rank_is_inferred_for_an_old_softmax_after_a_reshape():
    text = """g (float[N, 4] x) => (float[] y) {
        s = Shape(x) t = Concat<axis=0>(s, one) r = Reshape(x, t)
        k = Transpose<perm=[0, 2, 1]>(r) p = Mul(k, k) y = Softmax<axis=2>(p)
    }"""
    compiled = hal.compile(parse_model(text, 11, one=[1]), backends=["openvino"])
    np.testing.assert_allclose(compiled.run(np.ones((2, 4), np.float32))["y"], 0.25, rtol=1e-6)


def test_cases_with_known_bugs_pass_or_are_declined():
    operators = "BitShift Exp Max Min Sum ReduceL1 ReduceLogSumExp Softmax ConvTranspose MaxPool"
    operators += " QuantizeLinear DequantizeLinear"
    hal.conformance.check(
        "openvino",
        cases=[
            "edge",
            "graph/quantized-mlp",
            "quantized/AveragePool",
            *(f"op/{name}" for name in operators.split()),
        ],
    )


QDQ_PARAMETERS = {"scale": np.float32(0.25), "zero": np.uint8(117), "step": np.float32(0.0371)}


@pytest.mark.parametrize("opset", [11, 21])
def test_ungrouped_quantization_around_a_qdq_group_is_exact(opset):
    text = """g (float[1, 256] x) => (float[1, 256] y) {
        q = QuantizeLinear(x, scale, zero) a = DequantizeLinear(q, scale, zero)
        b = DequantizeLinear(w, one, signed_zero) p = MatMul(a, b)
        r = QuantizeLinear(p, scale, zero) y = DequantizeLinear(r, step, zero)
    }"""
    weights = {"w": np.eye(256, dtype=np.int8), "one": np.float32(1), "signed_zero": np.int8(0)}
    x = np.arange(-128, 128, dtype=np.float32)[None] / 8  # every second value is a tie
    graph = parse_model(text, opset, **QDQ_PARAMETERS, **weights)
    actual = hal.compile(graph, backends=["openvino"]).run(x)["y"]
    np.testing.assert_array_equal(actual, np.rint(x * 4) * QDQ_PARAMETERS["step"])


def test_dequantized_output_that_also_feeds_a_product_is_exact():
    text = """g (uint8[1, 256] x) => (float[1, 256] y, float[1, 1] p) {
        y = DequantizeLinear(x, step, zero) p = MatMul(y, w)
    }"""
    x = np.arange(256, dtype=np.uint8)[None]
    graph = parse_model(text, w=np.ones((256, 1), np.float32), **QDQ_PARAMETERS)
    actual = hal.compile(graph, backends=["openvino", "cpu"]).run(x)["y"]
    np.testing.assert_array_equal(actual, (np.float32(x) - 117) * QDQ_PARAMETERS["step"])


def test_load_config_hint_keeps_float32():
    hints = {"openvino": {"load_config": {"CPU": {"NUM_STREAMS": "1"}}}}
    x = np.load(ROOT / "examples" / "digits.npy")[:5]
    actual = hal.compile(DIGITS, backends=["openvino"], hints=hints).run(x)["probabilities"]
    expected = hal.compile(DIGITS, backends=["reference"]).run(x)["probabilities"]
    np.testing.assert_allclose(actual, expected, atol=1e-5)


@pytest.mark.parametrize(("weight", "backends"), [(64, ["openvino"]), (127, ["openvino", "cpu"])])
def test_quantized_products_do_not_saturate(weight, backends):
    text = """g (uint8[1, 32] x) => (uint8[1, 8] y) {
        a = DequantizeLinear(x, one, zero) b = DequantizeLinear(w, one, signed_zero)
        p = MatMul(a, b) y = QuantizeLinear(p, step, zero)
    }"""
    constants = {"one": np.float32(1), "zero": np.uint8(0), "signed_zero": np.int8(0)}
    graph = parse_model(
        text, w=np.full((32, 8), weight, np.int8), step=np.float32(8160), **constants
    )
    actual = hal.compile(graph, backends=backends).run(np.full((1, 32), 255, np.uint8))["y"]
    np.testing.assert_array_equal(actual, weight)
