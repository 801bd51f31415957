"""ONNX Runtime's default behavior that the plugin overrides."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from onnx import TensorProto, helper
from onnx.reference import ReferenceEvaluator

import hal
from hal.runtime.compiled_model import get_runner
from hal_cpu.ort import session
from tests.fakes import CHAIN, DIGITS, parse_model


@pytest.mark.parametrize(("user_value", "expected"), [(None, "1"), ("0", "0")])
def test_telemetry_is_disabled_before_import_unless_the_user_sets_it(user_value, expected):
    code = """
import os, sys
class ExitAtImport:  # so that onnxruntime is never loaded with telemetry on
    def find_spec(self, name, *_):
        if name == "onnxruntime":
            print(os.environ.get("ORT_DISABLE_TELEMETRY"), flush=True); os._exit(0)
sys.meta_path.insert(0, ExitAtImport())
import hal; hal.get_backends()"""
    env = {k: v for k, v in os.environ.items() if k != "ORT_DISABLE_TELEMETRY"}
    env |= {"ORT_DISABLE_TELEMETRY": user_value} if user_value else {}
    assert (
        subprocess.check_output([sys.executable, "-c", code], env=env, text=True).strip()
        == expected
    )


def test_workers_stop_spinning():
    session_options = session.create_session_options(hal.Options())
    assert session_options.get_session_config_entry("session.intra_op.spin_duration_us") == "50"


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_threads_stay_inside_the_affinity_mask():
    code = f"""
import os
mask = {{min(os.sched_getaffinity(0))}}
os.sched_setaffinity(0, mask)
import hal
compiled = hal.compile({str(DIGITS)!r}, backends="cpu")
assert all(os.sched_getaffinity(int(task)) == mask for task in os.listdir("/proc/self/task"))"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_result_owns_its_memory_and_keeps_no_arena_alive():
    assert hal.compile(parse_model(CHAIN), backends="cpu").run(np.ones((1, 4)))["y"].flags.owndata


def test_4_bit_weights_do_not_lower_the_activations_precision():
    rng = np.random.default_rng(0)
    graph = parse_model(
        "g (float[4, 64] x) => (float[4, 32] y) { w = DequantizeLinear<axis = 0, block_size = 32>(q, s) y = MatMul(x, w) }",
        s=np.float32(rng.uniform(0.5, 1, (2, 32))),
    )
    graph.graph.initializer.append(
        helper.make_tensor("q", TensorProto.INT4, [64, 32], rng.integers(-8, 8, 64 * 32))
    )
    x = rng.standard_normal((4, 64), np.float32)
    (expected,) = ReferenceEvaluator(graph).run(None, {"x": x})
    np.testing.assert_allclose(hal.compile(graph, backends="cpu").run(x)["y"], expected, atol=1e-3)


def test_consecutive_quantizations_both_round():
    graph = parse_model(
        """g (float[1] x) => (float[1] y) { a = QuantizeLinear(x, fine, z) b = DequantizeLinear(a, fine, z)
            c = QuantizeLinear(b, coarse, z) y = DequantizeLinear(c, coarse, z) }""",
        fine=np.float32(0.25),
        coarse=np.float32(1),
        z=np.uint8(0),
    )
    assert hal.compile(graph, backends="cpu").run([2.25])["y"] == 2


def test_artifacts_are_specific_to_the_processor():
    assert hal.get_backend("cpu").device.details["features"]


def test_conflicting_builds_are_detected(tmp_path, monkeypatch):
    monkeypatch.setattr(session.ort, "__file__", str(tmp_path / "onnxruntime" / "__init__.py"))
    for name, package in (
        ("onnxruntime", "onnxruntime"),
        ("onnxruntime_ep_x", "ep"),
        ("onnxruntime_gpu", "onnxruntime"),
    ):
        assert session.find_build_conflict() is None
        (tmp_path / f"{name}-1.0.dist-info").mkdir()
        (tmp_path / f"{name}-1.0.dist-info" / "RECORD").write_text(f"{package}/capi/x.so,,\n")
    assert "onnxruntime and onnxruntime-gpu are both installed" in session.find_build_conflict()


def test_profile_has_node_times_from_onnx_runtime():
    profile = hal.compile(DIGITS, backends="cpu").profile(np.zeros((1, 1, 8, 8)))
    assert {"Softmax", "Gemm"} <= {node.type for node in profile.nodes}


def test_max_opset_table_matches_the_installed_schemas():
    assert session._MAX_OPSET_BY_RELEASE.get(session.ort.__version__[:4]) in (
        None,
        session._query_max_schema_opset(),
    )


def test_bfloat16_outputs_together_with_strings():
    graph = parse_model(
        """g (string[1] s, float[1] x) => (string[1] t, bfloat16[1] b, bfloat16[1] c) {
            t = Identity(s) b = Cast<to = 16>(x) c = Identity(b) }"""
    )
    t, b, c = hal.compile(graph, backends="cpu").run({"s": ["é"], "x": [1.001]}).values()
    assert (t.tolist(), b.dtype.name, float(b[0]), float(c[0])) == (["é"], "bfloat16", 1, 1)


@pytest.mark.parametrize("dtype", ["int32", "int64"])
@pytest.mark.parametrize("constant", [False, True])
def test_minimum_integer_divided_by_minus_one_wraps(dtype, constant):
    minimum = np.iinfo(dtype).min
    a, b = np.array([minimum, minimum, -7, 7], dtype), np.array([-1, 2, 2, -1], dtype)
    second = "" if constant else f", {dtype}[4] b"
    text = f"g ({dtype}[4] a{second}) => ({dtype}[4] y) {{ y = Div(a, b) }}"
    compiled = hal.compile(parse_model(text, **({"b": b} if constant else {})), backends="cpu")
    y = compiled.run({"a": a} if constant else {"a": a, "b": b})["y"]
    assert y.tolist() == [minimum, minimum // 2, -3, -7]


def test_profile_has_the_users_names_for_convolutions():
    compiled = hal.compile(DIGITS, backends="cpu")
    nodes = compiled.profile(np.zeros((1, 1, 8, 8)), runs=1).nodes
    convolution_names = {
        node.name
        for node in get_runner(compiled).engine.request.model.ir.graph
        if node.op_type == "Conv"
    }
    assert {node.name for node in nodes if "Conv" in node.type} == convolution_names


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc/self/maps")
def test_close_unmaps_the_weights_while_a_bound_call_is_referenced():
    proto = parse_model(
        "g (float[64, 64] x) => (float[64, 64] y) { y = Mul(x, w) }",
        w=np.arange(4096, dtype=np.float32).reshape(64, 64),
    )
    compiled = hal.compile(proto, backends="cpu", cache=False)
    x = np.ones((64, 64), np.float32)
    call = compiled.bind({"x": x}, {"y": np.empty_like(x)})
    call()
    (build,) = get_runner(compiled).engine.restore_builds()
    directory = str(build.directory.path)
    assert directory in Path("/proc/self/maps").read_text()
    compiled.close()
    assert directory not in Path("/proc/self/maps").read_text()
