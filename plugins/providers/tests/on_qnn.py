"""Tests that test_own_build.py runs in an environment with QNN's emulator."""

import numpy as np
import pytest

import hal
from hal_cpu.ort.session import ort
from tests.fakes import parse_model

X = np.arange(-2, 6, dtype=np.float32).reshape(2, 2, 2)
GRAPHS = {
    "one_context": ("float[2,2,2] y) { a = Relu(x) y = Add(a, x) }", np.maximum(X, 0) + X),
    # QNN has no Det, so two EPContext nodes in different partitions share one binary.
    "split": ("float[2] y) { a = Relu(x) b = Det(a) y = Add(b, b) }", np.float32([0, -4])),
    # Here both are in one partition, which must load the binary once.
    "shared": (
        "float[2,2,2] y, float[2] z) { a = Relu(x) z = Det(a) d = Det(x) y = Add(a, d) }",
        np.maximum(X, 0) + np.linalg.det(X),
    ),
}


def write_context_model(path, text, embed_mode):
    session_options = ort.SessionOptions()
    ep_device = hal.get_backend("qnn").target.ep_device
    session_options.add_provider_for_devices([ep_device], {"backend_type": "htp"})
    for key, value in {"enable": 1, "embed_mode": embed_mode, "file_path": path}.items():
        session_options.add_session_config_entry(f"ep.context_{key}", str(value))
    ort.InferenceSession(
        parse_model(f"g (float[2,2,2] x) => ({text}", 17).SerializeToString(), session_options
    )


@pytest.mark.parametrize("embed_mode", [0, 1])
@pytest.mark.parametrize("graph_name", GRAPHS)
def test_ep_context_model_runs_and_can_be_saved(tmp_path, graph_name, embed_mode):
    text, expected = GRAPHS[graph_name]
    write_context_model(tmp_path / "context.onnx", text, embed_mode)
    compiled = hal.compile(tmp_path / "context.onnx", backends=["qnn", "cpu"])
    np.testing.assert_allclose(compiled.run(X)["y"], expected, atol=1e-2)
    compiled.save(tmp_path / "saved")
    for path in tmp_path.glob("context*"):
        path.unlink()
    np.testing.assert_allclose(
        hal.load_compiled(tmp_path / "saved").run(X)["y"], expected, atol=1e-2
    )


def test_int64_is_not_narrowed():
    graph, x = (
        parse_model("g (int64[2] x) => (int64[2] y) { y = Add(x, x) }"),
        np.int64([2**33 + 1, 1]),
    )
    np.testing.assert_array_equal(hal.compile(graph, backends=["qnn", "cpu"]).run(x)["y"], x + x)
