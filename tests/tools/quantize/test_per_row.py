"""Per-row dynamic quantization of the dense layers that follow a float node."""

import numpy as np
import onnx
import pytest

import hal
from tests.tools.quantize.helpers import (
    MATRIX,
    SEQUENCE_SHAPE,
    VECTOR_SHAPE,
    build_model,
    compute_relative_error,
    get_float_op_types,
    get_kernel_types,
    get_quantized_op_names,
    make_normal,
    run_on_cpu,
)

DENSE = "n = Neg(x) [dense] y = MatMul(n, w)"
GEMM = "n = Neg(x) [dense] y = Gemm<transB=1, alpha=2.0>(n, w, b)"


@pytest.mark.parametrize(
    ("shape", "body", "opset", "options"),
    [
        (SEQUENCE_SHAPE, DENSE, 13, {}),
        (SEQUENCE_SHAPE, DENSE, 21, {"activations": "int8", "weight_bits": 7}),
        (VECTOR_SHAPE, GEMM, 18, {}),
    ],
)
def test_rows_of_any_magnitude_keep_their_precision(shape, body, opset, options):
    source = build_model(
        shape, body, {"b": MATRIX[0] * 1e-5}, opset, f"float[N, {str([*shape])[1:-1]}] y"
    )
    quantized = hal.quantize(source, make_normal(4, *shape), **options)
    onnx.checker.check_model(quantized.to_proto(), full_check=True)
    assert get_quantized_op_names(quantized) == ["dense"]
    assert quantized.outputs == hal.load(source).outputs
    x = (make_normal(4, *shape, seed=1).T * np.float32([1e-4, 1, 1e6, 0])).T
    actual, expected = (run_on_cpu(m, x)[0] for m in (quantized, source))
    assert max(map(compute_relative_error, actual[:3], expected[:3])) < 0.03
    np.testing.assert_allclose(actual[3], expected[3], rtol=1e-6)


def test_a_channel_that_is_zero_in_the_samples_keeps_its_precision():
    source, samples = build_model(VECTOR_SHAPE, "n = Abs(x) y = MatMul(n, w)"), make_normal(20, 8)
    samples[:, :3] = 0
    x = make_normal(20, 8, seed=1)
    assert (
        compute_relative_error(
            run_on_cpu(hal.quantize(source, samples), x)[0], run_on_cpu(source, x)[0]
        )
        < 0.02
    )


def test_other_channels_keep_their_precision_with_an_outlier_channel():
    magnitudes = np.float32([300] + [1] * 63)
    source = build_model(
        (64,), "n = Neg(x) y = MatMul(n, c)", {"c": make_normal(64, 8) / magnitudes[:, None]}
    )
    x = make_normal(20, 64, seed=1) * magnitudes
    assert (
        compute_relative_error(
            run_on_cpu(hal.quantize(source, make_normal(20, 64) * magnitudes), x)[0],
            run_on_cpu(source, x)[0],
        )
        < 0.06
    )


def test_attention_stays_in_float_and_a_shared_input_is_quantized_once():
    body = """n = Neg(x) [q] a = MatMul(n, w) [k] b = MatMul(n, c) t = Transpose<perm=[0,2,1]>(b)
              [scores] y = MatMul(a, t)"""
    source, x = build_model(SEQUENCE_SHAPE, body, {"c": MATRIX.T}), make_normal(9, *SEQUENCE_SHAPE)
    quantized = hal.quantize(source, x)
    assert get_quantized_op_names(quantized) == ["q", "k"]
    assert [node.op_type for node in quantized.ir.graph].count("QuantizeLinear") == 1
    report = quantized.report
    assert "static" in {node.name: node.reason for node in report.float_nodes}["scores"]
    expected_errors = {n: hal.quantize(source, x, keep_float=[o]).error for n, o in ("qk", "kq")}
    assert {layer.name: layer.error for layer in report.layers} == pytest.approx(
        expected_errors, rel=1e-3
    )
    assert get_float_op_types(hal.quantize(source, x, static=True)) == ["Neg"]
    with pytest.raises(hal.ModelError, match="already quantized"):
        hal.quantize(quantized, x)


SHARED_PARAMETER_CASES = {
    "shared input": "n = Neg(x) [a] p = MatMul(n, w) [b] q = MatMul(n, c) y = Mul(p, q)",
    "tied weights": "n = Neg(x) [a] p = MatMul(n, w) s = Sin(p) [b] y = MatMul(s, w)",
}


@pytest.mark.parametrize("case", SHARED_PARAMETER_CASES)
def test_sensitivity_and_max_error_match_keep_float(case):
    source, samples = (
        build_model(SEQUENCE_SHAPE, SHARED_PARAMETER_CASES[case], {"c": MATRIX.T}),
        make_normal(9, *SEQUENCE_SHAPE),
    )
    expected = {
        name: hal.quantize(source, samples, keep_float=[other]).error
        for name, other in ("ab", "ba")
    }
    limited = hal.quantize(source, samples, max_error=min(expected.values()) * 1.001)
    sensitivities = {layer.name: layer.error for layer in limited.report.layers}
    assert sensitivities == pytest.approx(expected, rel=1e-3)
    assert limited.error == pytest.approx(min(expected.values()), rel=1e-3)


def test_tied_weights_are_stored_once():
    source = build_model(
        SEQUENCE_SHAPE, "n = Neg(x) a = MatMul(n, w) b = MatMul(a, w) y = MatMul(b, w)"
    )
    quantized = hal.quantize(source, make_normal(9, *SEQUENCE_SHAPE))
    assert [value.shape for value in quantized.ir.graph.initializers.values()].count(
        MATRIX.shape
    ) == 1
    assert quantized.error < 0.03


def test_the_cpu_backend_still_fuses_gelu():
    body = """n = Neg(x) p = MatMul(n, w) a = Add(p, b) d = Div(a, root) e = Erf(d) s = Add(e, one)
              m = Mul(a, s) g = Mul(m, half) y = MatMul(g, w)"""
    source = build_model(
        SEQUENCE_SHAPE, body, {"b": MATRIX[0], "root": 2**0.5, "one": 1.0, "half": 0.5}
    )
    assert "Erf" not in get_kernel_types(
        hal.quantize(source, x := make_normal(9, *SEQUENCE_SHAPE)), x
    )


def test_a_small_head_stays_in_float():
    body = "n = Neg(x) [a] p = MatMul(n, w) [b] q = MatMul(p, w) [head] y = MatMul(q, c)"
    quantized = hal.quantize(
        build_model(SEQUENCE_SHAPE, body, {"c": MATRIX[:, :1]}), make_normal(9, *SEQUENCE_SHAPE)
    )
    assert get_quantized_op_names(quantized) == ["a", "b"]


def test_a_stem_that_causes_most_of_the_error_stays_in_float():
    body = "[stem] a = Conv(x, c) n = Sin(a) [dense] y = MatMul(n, wide)"
    source = build_model((2, 8), body, {"c": make_normal(2, 2, 1) * 9, "wide": make_normal(8, 64)})
    quantized = hal.quantize(source, make_normal(50, 2, 8))
    assert get_quantized_op_names(quantized) == ["dense"]
    assert quantized.error < 0.02
    assert "much of the error" in quantized.report.float_nodes[0].reason
