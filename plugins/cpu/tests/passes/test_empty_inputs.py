"""Empty tensors, on which some of ONNX Runtime's kernels abort the process."""

import numpy as np
import onnx
import pytest
from onnxruntime.quantization import quantize_dynamic

import hal
from tests.fakes import parse_model

RNG = np.random.default_rng(0)
GATE_COUNTS = {"RNN": 1, "GRU": 3, "LSTM": 4}


def build_recurrent_model(op_type, opset=17, sizes="T, B", outputs="y, h", state=', "", "", first'):
    text = f"""g (float[{sizes}, 3] x, float[2, B, 5] first) => ({outputs.removeprefix('"", ')}) {{
        [layer] {outputs} = {op_type}<hidden_size = 5, direction = "bidirectional">(x, w, r{state})
    }}"""
    w, r = (RNG.standard_normal((2, 5 * GATE_COUNTS[op_type], n), np.float32) for n in (3, 5))
    return parse_model(text, opset, w=w, r=r)


def generate_inputs(steps, batch):
    shapes = {"x": (steps, batch, 3), "first": (2, batch, 5)}
    return {name: RNG.standard_normal(shape, np.float32) for name, shape in shapes.items()}


@pytest.mark.parametrize("op_type", GATE_COUNTS)
@pytest.mark.parametrize("opset", [7, 22])
def test_empty_input_returns_the_initial_state(op_type, opset):
    proto = build_recurrent_model(op_type, opset)
    with hal.compile(proto, backends="cpu") as compiled:
        for steps, batch in (4, 0), (0, 2), (0, 0):
            outputs = compiled.run(inputs := generate_inputs(steps, batch))
            assert outputs["y"].shape == (steps, 2, batch, 5)
            np.testing.assert_array_equal(outputs["h"], inputs["first"], strict=True)
        expected = hal.compile(proto, backends="reference").run(inputs := generate_inputs(4, 2))
        for name, value in compiled.run(inputs).items():
            np.testing.assert_allclose(value, expected[name], atol=1e-5)


def test_omitted_initial_state_is_zero():
    proto = build_recurrent_model("LSTM", sizes="0, 2", outputs='"", h, c', state="")
    for value in hal.compile(proto, backends="cpu").run(generate_inputs(0, 2)).values():
        np.testing.assert_array_equal(value, np.zeros((2, 2, 5), np.float32), strict=True)


@pytest.mark.parametrize("op_type", GATE_COUNTS)
def test_layer_without_input_features_applies_its_bias(op_type):
    rows, x = GATE_COUNTS[op_type], np.ones((3, 2, 0), np.float32)
    shapes = {"w": (1, rows, 0), "r": (1, rows, 1), "b": (1, 2 * rows)}
    weights = {name: np.ones(shape, np.float32) for name, shape in shapes.items()}
    text = f"g (float[3, 2, 0] x) => (y) {{ y = {op_type}<hidden_size = 1>(x, w, r, b) }}"
    y = hal.compile(parse_model(text, **weights), backends="cpu,reference").run(x)["y"]
    gate, value = 1 / (1 + np.exp(-2)), np.tanh(2)
    first_step = {"RNN": value, "GRU": (1 - gate) * value, "LSTM": gate * np.tanh(gate * value)}
    np.testing.assert_allclose(y[0], first_step[op_type], rtol=1e-5)


def test_dynamically_quantized_lstm_accepts_an_empty_batch(tmp_path):
    proto = onnx.shape_inference.infer_shapes(build_recurrent_model("LSTM"))
    quantize_dynamic(proto, tmp_path / "model.onnx")
    with hal.compile(tmp_path / "model.onnx", backends="cpu") as compiled:
        assert compiled.run(generate_inputs(4, 0))["y"].shape == (4, 2, 0, 5)
        assert "DynamicQuantizeLSTM" in [
            n.type for n in compiled.profile(generate_inputs(4, 2)).nodes
        ]


def test_profile_counts_the_layer_once_under_its_name():
    nodes = (
        hal.compile(build_recurrent_model("GRU"), backends="cpu")
        .profile(generate_inputs(4, 2))
        .nodes
    )
    assert [node.name for node in nodes if node.type in ("GRU", "If")] == ["layer"]


@pytest.mark.parametrize("dtype", ["float", "float16", "int64"])
@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("bhid,bhjd->bhij", ["0234", "0254"]),
        ("bhid,bhjd->bhij", ["2230", "2250"]),
        ("bhwc, hkc -> bhwk", ["2034", "054"]),
        ("...id,...jd->...ij", ["0134", "1254"]),
        ("i...d,jd", ["3020", "50"]),
        ("bi,bi->", ["03", "03"]),
        ("bhid,bhjd->bhij", ["2234", "2254"]),
    ],
)
def test_einsum_of_empty_operands_matches_numpy(equation, shapes, dtype):
    a, b = (f"{dtype}[{', '.join('?' * len(shape))}]" for shape in shapes)
    proto = parse_model(
        f"""g ({a} a, {b} b) => (y) {{ y = Einsum<equation = "{equation}">(a, b) }}"""
    )
    numpy_dtype = {"float": "float32"}.get(dtype, dtype)
    a, b = (RNG.integers(0, 9, list(map(int, shape))).astype(numpy_dtype) for shape in shapes)
    y = hal.compile(proto, backends="cpu").run({"a": a, "b": b})["y"]
    np.testing.assert_array_equal(y, np.einsum(equation, a, b), strict=True)
