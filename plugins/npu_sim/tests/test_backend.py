"""What the backend declines, and what it imports."""

import subprocess
import sys

import numpy as np
import pytest

import hal
from plugins.npu_sim.tests.qdq import Input, Weights, build_qdq_model, run_on_npu, run_unoptimized
from tests import fakes
from tests.formats.tflite.writer import TensorSpec, make_input, make_single_op_model


def test_automatic_selection_excludes_the_backend(network):
    assert "npu_sim" not in hal.explain(network).backends


def test_decline_reason_of_a_float_model_suggests_hal_quantize(float_network):
    plan = hal.explain(float_network, backends=["npu_sim", "cpu"])
    assert plan.backends == ["cpu"]
    assert all("hal quantize" in declined.reason for declined in plan.declined)


def get_decline_reasons(model):
    return [group.reason for group in hal.explain(model, backends=["npu_sim", "cpu"]).declined]


@pytest.mark.parametrize(("operator", "count"), [("RSQRT", 1), ("SQUARED_DIFFERENCE", 2)])
def test_decline_reason_names_an_operator_without_an_integer_form(operator, count):
    inputs = [make_input(np.ones((1, 4), np.int8), 0.1) for _ in range(count)]
    (reason,) = get_decline_reasons(
        make_single_op_model(operator, inputs, TensorSpec("int8", (1, 4), scale=0.1)).content
    )
    assert f"no integer form of tflite.{operator}" in reason and "hal quantize" not in reason


def test_hal_quantize_is_not_suggested_where_it_cannot_help(float_network):
    unsupported_model = fakes.parse_model("g (float[2, 2] x) => (float y) { y = Det(x) }")
    assert get_decline_reasons(unsupported_model) == ["the NPU has no command for Det"]
    samples = np.random.default_rng(0).random((2, 24, 24, 3), np.float32)
    remaining_reasons = get_decline_reasons(
        hal.quantize(float_network, samples, keep_float=["Softmax"])
    )
    assert remaining_reasons == ["it computes in floating point, and the NPU in int8"]


@pytest.mark.parametrize(
    ("operator", "attributes", "reason"),
    [
        (("Conv", Input((1, 2, 3, 3, 3)), Weights((2, 2, 1, 1, 1))), {}, "one or two dimensions"),
        (("Conv", Input((1, 2, 3, 3)), Weights((2, 2, 1, 1), 1)), {}, "not per output channel"),
        (("Conv", Input((1, 1, 3, 3)), Weights((1, 1, 1, 1)), np.float32([1e9])), {}, "bias"),
        (("MatMul", Input((1, 40000)), Input((40000, 1))), {}, "overflow"),
        (("Div", Input((4,)), Input((4,))), {}, "single constant"),
        (("Softmax", Input((1, 300_000), 1)), {}, "sram_kib"),
        (
            ("Resize", Input((4, 4)), np.float32([0, 0, 0.5, 0.5]), None, [4, 4]),
            {"coordinate_transformation_mode": "tf_crop_and_resize"},
            "no coordinate transformation",
        ),
        (("Hardmax", Input((1, 3))), {}, "no command for Hardmax"),
        (("Resize", Input((1, 1, 4, 4)), None, None, [1, 1, 8, 8]), {"mode": "cubic"}, "nearest"),
    ],
)
def test_declines_with_the_reason(operator, attributes, reason):
    with pytest.raises(hal.UnsupportedError, match=reason):
        run_on_npu(*build_qdq_model(*operator, **attributes))


def test_a_long_sum_runs_if_its_weights_cannot_overflow():
    model, inputs = build_qdq_model("MatMul", Input((1, 40000)), Weights((40000, 3)))
    (result,), (expected,) = run_on_npu(model, inputs, sram_kib=8), run_unoptimized(model, inputs)
    assert np.abs(result.astype(int) - expected).max() <= 1


def test_a_stream_over_the_command_limit_is_rejected_before_emission():
    model, inputs = build_qdq_model("Conv", Input((1, 256, 64, 64)), Weights((256, 256, 3, 3)))
    with pytest.raises(hal.BackendError, match="the limit is 500,000; raise the hint sram_kib"):
        run_on_npu(model, inputs, sram_kib=1)


def test_per_channel_quantize_and_dequantize_are_exact():
    model = fakes.parse_model(
        """edges (float[2, 3, 4] x) => (int8[2, 4, 3] q, float[2, 12] y) {
            t = Transpose<perm = [0, 2, 1]>(x)
            q = QuantizeLinear<axis = 2>(t, scales, zeros)
            d = DequantizeLinear<axis = 2>(q, scales, zeros)
            y = Flatten(d)
        }""",
        scales=np.float32([0.5, 0.01, 0.25]),
        zeros=np.int8([0, -7, 100]),
    )
    x = np.float32([np.inf, -np.inf, 1e30, *np.arange(-10, 11) / 4]).reshape(2, 3, 4)
    np.testing.assert_equal(run_on_npu(model, x), run_unoptimized(model, {"x": x}))


def get_heavy_imports(code):
    code += "; import sys; print(*{'numba', 'onnx', 'onnx_ir', 'onnxruntime'} & {*sys.modules})"
    process = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    )
    return set(process.stdout.split())


def test_listing_the_device_imports_no_heavy_module():
    assert get_heavy_imports("import hal; hal.get_backend('npu_sim').device") == set()


@pytest.mark.slow
def test_a_warm_start_imports_no_onnx_and_compiles_no_kernel(network, cache_dir):
    script = (
        f"import hal, numpy; c = hal.compile({str(network)!r}, backends=['npu_sim']);"
        "c.run(numpy.zeros((1, 24, 24, 3), 'f'))"
    )
    get_heavy_imports(script)
    cache_assertion = (
        "; from hal_npu_sim.machine.kernels import run_matrix; assert run_matrix.stats.cache_hits"
    )
    assert get_heavy_imports(script + cache_assertion) == {"numba"}
