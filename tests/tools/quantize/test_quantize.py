import logging
import os
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

import hal
from hal.plugin import Graph
from hal.tools.quantize.qdq import import_ort_quantization
from tests.tools.quantize.helpers import (
    IMAGE_SHAPE,
    KERNEL,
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

EXAMPLES = Path(__file__).parents[3] / "examples"
DIGITS = np.load(EXAMPLES / "digits.npy")


@pytest.fixture(scope="module")
def quantized_digits(default_weight_bits):
    return hal.quantize(EXAMPLES / "digits.onnx", DIGITS[:50])


def test_a_cnn_is_fully_quantized_and_classifies_unseen_digits(quantized_digits):
    expected_labels = run_on_cpu(EXAMPLES / "digits.onnx", DIGITS[50:])[0].argmax(1)
    assert get_float_op_types(quantized_digits) == []
    assert (
        np.mean(run_on_cpu(quantized_digits, DIGITS[50:])[0].argmax(1) == expected_labels) >= 0.98
    )
    original = hal.load(EXAMPLES / "digits.onnx")
    assert (quantized_digits.inputs, quantized_digits.outputs) == (
        original.inputs,
        original.outputs,
    )
    assert quantized_digits.metadata == original.metadata


def test_qdq_groups_run_as_integer_kernels(quantized_digits):
    kernel_types = get_kernel_types(quantized_digits, DIGITS[:1])
    assert {"QLinearConv", "QGemm"} <= kernel_types
    assert not kernel_types & {"Conv", "FusedConv", "Gemm", "Relu"}


def test_weights_are_int8_for_each_output_channel(quantized_digits):
    for op in Graph(quantized_digits.ir).ops:
        if op.type == "Conv":
            _, weights, bias = op.inputs
            assert (weights.dtype, bias.dtype) == (np.int8, np.int32)
            assert (weights.quant.axis, len(weights.quant.scales)) == (0, weights.shape[0])


def test_reported_error_matches_an_independent_measurement(quantized_digits):
    expected = ReferenceEvaluator(str(EXAMPLES / "digits.onnx")).run(None, {"image": DIGITS[:50]})
    expected_error = compute_relative_error(
        run_on_cpu(quantized_digits, DIGITS[:50])[0], expected[0]
    )
    assert (
        quantized_digits.error
        == quantized_digits.report.error
        == pytest.approx(expected_error, rel=0.01)
    )
    assert quantized_digits.report.samples == 50
    assert "most sensitive layer" in str(quantized_digits.report)


def test_the_result_is_valid_onnx_that_saves_and_pickles(quantized_digits, tmp_path):
    quantized_digits.save(tmp_path / "m.onnx")
    onnx.checker.check_model(tmp_path / "m.onnx", full_check=True)
    for copy in (tmp_path / "m.onnx", pickle.loads(pickle.dumps(quantized_digits))):
        np.testing.assert_array_equal(
            run_on_cpu(copy, DIGITS)[0], run_on_cpu(quantized_digits, DIGITS)[0]
        )


def test_saving_does_not_overwrite_the_float_model(tmp_path):
    hal.load(EXAMPLES / "digits.onnx").save(path := tmp_path / "float.onnx")
    with pytest.raises(hal.OptionError, match="would replace"):
        hal.quantize(path, DIGITS[:4]).save(path)


def test_the_source_is_unchanged_and_the_result_is_deterministic(quantized_digits):
    source = hal.load(EXAMPLES / "digits.onnx")
    original_bytes = source.to_proto().SerializeToString()
    assert hal.quantize(source, DIGITS[:50]).digest == quantized_digits.digest
    assert source.to_proto().SerializeToString() == original_bytes


def test_default_weight_bits_follow_the_processor(quantized_digits, default_weight_bits):
    conv = next(op for op in Graph(quantized_digits.ir).ops if op.type == "Conv")
    assert quantized_digits.report.weight_bits == default_weight_bits
    assert np.abs(conv.inputs[1].constant).max() == {7: 64, 8: 127}[default_weight_bits]


def test_options_set_activation_type_and_weight_bits():
    options = {"activations": "int8", "weight_bits": 7, "calibration": "minmax"}
    quantized = hal.quantize(EXAMPLES / "digits.onnx", DIGITS, **options)
    conv = next(op for op in Graph(quantized.ir).ops if op.type == "Conv")
    assert conv.inputs[0].dtype == np.int8
    assert np.abs(conv.inputs[1].constant).max() == 64
    assert quantized.error < 0.03


BATCH_NORM_CONSTANTS = {
    "g": make_normal(4) + 2,
    "b": make_normal(4, seed=1),
    "m": make_normal(4, seed=2),
    "v": 1 + KERNEL[0, :, 0, 0],
}
FULLY_QUANTIZED_PATTERNS = {
    "batch norm after": (
        IMAGE_SHAPE,
        "c = Conv(x, k) y = BatchNormalization(c, g, b, m, v)",
        BATCH_NORM_CONSTANTS,
    ),
    "batch norm before": (
        IMAGE_SHAPE,
        "c = BatchNormalization(x, g, b, m, v) y = Conv(c, k)",
        BATCH_NORM_CONSTANTS,
    ),
    "residual": (IMAGE_SHAPE, "c = Conv<pads=[1,1,1,1]>(x, k) a = Add(c, x) y = Relu(a)", {}),
    "clip": (IMAGE_SHAPE, "c = Conv(x, k) y = Clip(c, lo, hi)", {"lo": -0.5, "hi": 1.0}),
    "relu with two consumers": (IMAGE_SHAPE, "c = Conv(x, k) r = Relu(c) y = Mul(r, c)", {}),
    "depthwise": (
        IMAGE_SHAPE,
        "y = Conv<group=4>(x, d, b)",
        {"d": KERNEL[:, :1], "b": make_normal(4)},
    ),
    "grouped": (IMAGE_SHAPE, "y = Conv<group=2>(x, d)", {"d": KERNEL[:, :2]}),
    "transposed": (
        IMAGE_SHAPE,
        "c = ConvTranspose(x, k) y = Add(c, b)",
        {"b": make_normal(4, 1, 1)},
    ),
    "transposed groups": (
        IMAGE_SHAPE,
        "y = ConvTranspose<group=2>(x, k, b)",
        {"b": make_normal(8)},
    ),
    "pad, pool": (
        IMAGE_SHAPE,
        "p = Pad(x, pads, z) c = Conv(p, k) y = AveragePool<kernel_shape=[2,2]>(c)",
        {"pads": np.array([0, 0, 1, 1] * 2), "z": 0.0},
    ),
    "resize, concat": (
        IMAGE_SHAPE,
        "c = Conv(x, k) s = Sigmoid(c) j = Concat<axis=1>(c, s) y = Resize(j, , up)",
        {"up": [1.0, 1.0, 2.0, 2.0]},
    ),
    "split, table": (
        IMAGE_SHAPE,
        "c = Conv(x, k) a, b = Split<axis=1, num_outputs=2>(c) h = HardSwish(a) y = Sub(h, b)",
        {},
    ),
    "dropout, identity": (VECTOR_SHAPE, "a = MatMul(x, w) d = Dropout(a) y = Identity(d)", {}),
    "gemm scalars": (
        VECTOR_SHAPE,
        "y = Gemm<alpha=2.0, beta=0.5>(x, w, c)",
        {"c": make_normal(1, 8)},
    ),
    "bias as Add": (
        VECTOR_SHAPE,
        "a = MatMul(x, w) b = Add(c, a) y = Div(b, t)",
        {"c": MATRIX[0], "t": 2.0},
    ),
    "tied weights": (VECTOR_SHAPE, "a = Gemm(x, w) b = Gemm<transB=1>(a, w) y = Gemm(b, w)", {}),
    "weights used as data": (
        SEQUENCE_SHAPE,
        "a = MatMul(x, w) y = MatMul(c, a)",
        {"c": make_normal(5, 5)},
    ),
    "stacked weights": (SEQUENCE_SHAPE, "y = MatMul(x, c)", {"c": make_normal(1, 8, 3)}),
    "attention": (
        SEQUENCE_SHAPE,
        "q = MatMul(x, w) t = Transpose<perm=[0,2,1]>(x) s = MatMul(q, t) d = Div(s, n)"
        "p = Softmax(d) y = MatMul(p, x)",
        {"n": 3.0},
    ),
}


@pytest.mark.parametrize("name", FULLY_QUANTIZED_PATTERNS)
def test_patterns_are_fully_quantized_with_small_error(name):
    shape, body, constants = FULLY_QUANTIZED_PATTERNS[name]
    source = build_model(shape, body, constants)
    quantized = hal.quantize(source, make_normal(300, *shape))
    x = make_normal(20, *shape, seed=1)
    assert get_float_op_types(quantized) == []
    assert compute_relative_error(run_on_cpu(quantized, x)[0], run_on_cpu(source, x)[0]) < 0.06


def test_an_old_opset_is_converted():
    source = build_model(IMAGE_SHAPE, "c = Conv(x, k) y = Clip<min=0.0, max=6.0>(c)", opset=9)
    quantized = hal.quantize(source, make_normal(50, *IMAGE_SHAPE))
    assert get_float_op_types(quantized) == []
    assert quantized.error < 0.03


def test_float_nodes_read_values_that_were_never_rounded():
    body = "e = Erf(x) a = MatMul(e, w) y = Add(a, e) z = Neg(e)"
    source = build_model(SEQUENCE_SHAPE, body, outputs="float[] y, float[] z")
    quantized = hal.quantize(source, x := make_normal(20, *SEQUENCE_SHAPE), static=True)
    assert get_float_op_types(quantized) == ["Erf", "Add", "Neg"]
    np.testing.assert_array_equal(run_on_cpu(quantized, x)[1], run_on_cpu(source, x)[1])


def test_a_branch_reads_a_quantized_result():
    source = build_model(
        VECTOR_SHAPE,
        """a = MatMul(x, w) s = ReduceSum<keepdims=0>(x) c = Greater(s, z)
        y = If(c) <then_branch = t () => (float[] p) { p = Neg(a) },
                   else_branch = e () => (float[] q) { q = MatMul(a, w) }>""",
        {"z": 0.0},
    )
    quantized = hal.quantize(source, [make_normal(9, 8, seed=seed) for seed in range(6)])
    assert 0 < quantized.report.error < 0.03


@pytest.mark.parametrize("mask_value", [-1e4, -np.inf])
def test_an_attention_mask_stays_in_float(mask_value):
    mask = np.triu(np.full((5, 8), mask_value), 1)
    source = build_model(
        SEQUENCE_SHAPE, "a = MatMul(x, w) [mask] m = Add(a, c) y = Softmax(m)", {"c": mask}
    )
    quantized = hal.quantize(source, make_normal(20, *SEQUENCE_SHAPE))
    assert get_float_op_types(quantized) == ["Add", "Softmax"]
    assert quantized.error < 0.03


def test_attention_over_a_long_sequence_stays_in_float():
    body = "q = MatMul(x, w) t = Transpose<perm=[0,2,1]>(x) s = MatMul(q, t) p = Softmax(s)"
    source = build_model((900, 8), f"{body} y = MatMul(p, x)", {"w": MATRIX / 2})
    quantized = hal.quantize(source, make_normal(1, 900, 8))
    assert get_float_op_types(quantized) == ["Softmax", "MatMul"]
    assert quantized.error < 0.05


def test_scores_keep_their_precision_when_concatenated_with_boxes():
    body = "a = MatMul(x, w) s = Sigmoid(a) b = Mul(a, c) y = Concat<axis=1>(b, s)"
    source = build_model(VECTOR_SHAPE, body, {"c": 640.0})
    quantized = hal.quantize(source, x := make_normal(50, 8))
    assert (
        compute_relative_error(run_on_cpu(quantized, x)[0][:, 8:], run_on_cpu(source, x)[0][:, 8:])
        < 0.02
    )


@pytest.mark.parametrize("shape", [VECTOR_SHAPE, SEQUENCE_SHAPE])
def test_equalization_reduces_the_error_from_outlier_channels(shape, monkeypatch):
    wide = make_normal(8, 32)
    wide[:, 0] *= 200
    constants = {"wide": wide, "compensating": make_normal(32, 8) / np.abs(wide).max(0)[:, None]}
    source = build_model(
        shape, "a = MatMul(x, wide) n = Neg(a) y = MatMul(n, compensating)", constants
    )
    equalized = hal.quantize(source, make_normal(200, *shape), static=True)
    monkeypatch.setattr("hal.tools.quantize.quantizer.equalize_channels", lambda *arguments: None)
    with pytest.warns(hal.HalWarning):
        assert (
            equalized.error < hal.quantize(source, make_normal(200, *shape), static=True).error / 3
        )


def test_a_convolution_between_float_nodes_is_equalized():
    magnitudes = np.float32([1] * 7 + [100])[:, None, None]
    constants = {
        "up": magnitudes,
        "c": make_normal(8, 4, 3, 3) * magnitudes[..., None],
        "down": 1 / magnitudes,
    }
    constants["c"][4:, 3] /= 100
    body = "n = Neg(x) a = Mul(n, up) b = Conv<group=2>(a, c) m = Neg(b) y = Mul(m, down)"
    assert (
        hal.quantize(build_model((8, 6, 6), body, constants), make_normal(20, 8, 6, 6)).error < 0.1
    )


def test_consecutive_convolutions_are_equalized_without_a_float_node():
    magnitudes = np.array([1] * 7 + [500])[:, None, None, None]
    constants = {
        "wide": make_normal(8, 4, 1, 1) * magnitudes,
        "compensating": make_normal(8, 1, 3, 3) / magnitudes,
    }
    source = build_model(
        IMAGE_SHAPE, "a = Conv(x, wide) r = Relu(a) y = Conv<group=8>(r, compensating)", constants
    )
    quantized = hal.quantize(source, x := make_normal(50, *IMAGE_SHAPE))
    assert get_float_op_types(quantized) == []
    assert compute_relative_error(run_on_cpu(quantized, x)[0], run_on_cpu(source, x)[0]) < 0.05


def test_rounding_weights_does_not_shift_the_mean():
    weights = np.full((64, 4), 0.4)  # rounds to zero at the scale that the first row sets
    weights[0] = 127
    x = np.random.default_rng(0).random((200, 64), np.float32)
    x[:, 0] /= 100
    source = build_model((64,), "y = Gemm(x, c)", {"c": weights})
    mean = run_on_cpu(hal.quantize(source, x, weight_bits=8), x)[0].mean()
    assert mean == pytest.approx((x @ weights).mean(), rel=0.01)


def test_a_layer_that_determines_a_size_stays_in_float():
    body = """[length] a = MatMul(x, c) b = Abs(a) s = ReduceSum<keepdims=0>(b) r = Range(z, s, step)
              [sound] m = MatMul(x, w) y = Neg(m)"""
    constants = {"c": MATRIX[:, :1], "z": 0.0, "step": 0.001}
    source = build_model(VECTOR_SHAPE, body, constants, outputs="float[] y, float[] r")
    quantized = hal.quantize(source, x := make_normal(20, 8))
    assert get_quantized_op_names(quantized) == ["sound"]
    np.testing.assert_array_equal(run_on_cpu(quantized, x)[1], run_on_cpu(source, x)[1])


def build_sensitive_model():
    """Build a model whose second layer adds a large offset, which the next nodes subtract."""
    body = """[first] a = Gemm(x, w) [sensitive] b = Gemm(a, w, offset) n = Neg(b) c = Add(n, offset)
              [last] y = Gemm(c, w)"""
    return build_model(VECTOR_SHAPE, body, {"offset": np.full(8, 400.0)})


def test_a_large_error_warns_and_the_report_ranks_its_layer_first():
    with pytest.warns(hal.HalWarning, match="changes the results"):
        quantized = hal.quantize(build_sensitive_model(), make_normal(100, 8))
    assert quantized.report.layers[0].name == "sensitive"
    assert quantized.report.layers[1].error < 0.05


@pytest.mark.parametrize("static", [False, True])
def test_max_error_leaves_only_the_sensitive_layer_in_float(static):
    x = make_normal(100, 8)
    quantized = hal.quantize(build_sensitive_model(), x, max_error=0.05, static=static)
    assert get_quantized_op_names(quantized) == ["first", "last"]
    assert (
        compute_relative_error(
            run_on_cpu(quantized, x)[0], run_on_cpu(build_sensitive_model(), x)[0]
        )
        <= 0.05
    )
    assert "max_error" in {n.name: n.reason for n in quantized.report.float_nodes}["sensitive"]


def test_an_unattainable_max_error_is_rejected():
    with pytest.raises(hal.ModelError, match=r"within an error of 1e-06: the smallest error"):
        hal.quantize(build_sensitive_model(), make_normal(100, 8), max_error=1e-6)


def test_keep_float_accepts_names_and_types():
    by_name = hal.quantize(build_sensitive_model(), make_normal(100, 8), keep_float=["sensitive"])
    assert get_quantized_op_names(by_name) == ["first", "last"]
    by_type = hal.quantize(EXAMPLES / "digits.onnx", DIGITS, keep_float=["Softmax"])
    assert get_float_op_types(by_type) == ["Softmax"]
    with pytest.raises(hal.OptionError, match="did you mean 'sensitive'"):
        hal.quantize(build_sensitive_model(), make_normal(4, 8), keep_float=["sensitiv"])


def test_a_model_with_nothing_to_quantize_is_rejected(quantized_digits):
    with pytest.raises(hal.ModelError, match="already quantized"):
        hal.quantize(quantized_digits, DIGITS)
    with pytest.raises(hal.ModelError, match="no float32 convolution or matrix product"):
        hal.quantize(build_model(VECTOR_SHAPE, "y = Relu(x)"), make_normal(4, 8))
    with pytest.raises(hal.ModelError, match="zero in all samples"):
        hal.quantize(build_model(VECTOR_SHAPE, "y = MatMul(x, w)"), np.zeros((4, 8)))


@pytest.mark.parametrize("option", [{"max_error": 5}, {"max_eror": 0.1}, {"weight_bits": 4}])
def test_invalid_options_are_rejected(option):
    with pytest.raises(hal.OptionError, match=next(iter(option))):
        hal.quantize(build_sensitive_model(), make_normal(4, 8), **option)


def test_ort_logging_is_suppressed_but_application_logging_is_not(caplog, monkeypatch):
    from onnxruntime.quantization import QDQQuantizer

    original = QDQQuantizer.quantize_model

    def quantize_and_log(self):
        logging.warning("application message")
        return original(self)

    monkeypatch.setattr(QDQQuantizer, "quantize_model", quantize_and_log)
    # ONNX Runtime logs a warning when this bias exceeds the int32 range.
    source = build_model(VECTOR_SHAPE, "y = Gemm(x, c, b)", {"c": MATRIX * 1e-9, "b": MATRIX[0]})
    with caplog.at_level(logging.INFO):
        hal.quantize(source, make_normal(9, 8))
    assert {r.message for r in caplog.records if r.name == "root"} == {"application message"}


def test_telemetry_is_off_and_nothing_is_printed_or_configured():
    script = f"""
import logging, os, sys, hal
class ImportChecker:
    def find_spec(self, name, *args):
        assert name != "onnxruntime" or os.environ["ORT_DISABLE_TELEMETRY"] == "1"
sys.meta_path.insert(0, ImportChecker())
hal.quantize({str(EXAMPLES / "digits.onnx")!r}, {str(EXAMPLES / "digits.npy")!r}).report
assert not logging.root.handlers and not logging.root.filters
"""
    env = {key: value for key, value in os.environ.items() if key != "ORT_DISABLE_TELEMETRY"}
    process = subprocess.run(
        [sys.executable, "-c", script], env=env, capture_output=True, text=True
    )
    assert (process.returncode, process.stdout, process.stderr) == (0, "", "")


def test_telemetry_is_disabled_after_an_earlier_import(monkeypatch):
    calls = []
    monkeypatch.setattr("onnxruntime.disable_telemetry_events", lambda: calls.append(True))
    import_ort_quantization()
    assert calls


def test_missing_onnxruntime_error_gives_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(hal.HalError, match="pip install onnxruntime"):
        hal.quantize(build_sensitive_model(), make_normal(4, 8))
