"""Forms that ONNX Runtime mishandles are rewritten for cpu, or declined with the reason."""

from itertools import product

import numpy as np
import pytest

import hal
from hal_cpu.ort.session import native
from tests.fakes import FakePlugin, parse_model

X = np.random.default_rng(0).standard_normal((2, 2, 9, 8), np.float32)
WEIGHTS = {"w": X[:, :, :3, :3].copy(), "s": np.float32(0.05), "z": np.int8(3)}
QDQ_TEMPLATE = "q = QuantizeLinear(x, s, z) d = DequantizeLinear(q, s, z) r = {} p = QuantizeLinear(r, s, z) y = DequantizeLinear(p, s, z)"


@pytest.mark.parametrize(
    ("opset", "shape", "nodes"),
    [
        (13, "N, 2, H, W", 'y = Conv<dilations=[2, 3], auto_pad="SAME_UPPER">(x, w)'),
        (13, "N, 2, 9, 8", 'y = Conv<dilations=[2, 2], strides=[2, 2], auto_pad="SAME_LOWER">(x, w)'),
        (13, "N, 2, H, W", 'y = MaxPool<kernel_shape=[1, 1], strides=[3, 3], auto_pad="SAME_UPPER">(x)'),
        (13, "N, 2, H, W", 'y = MaxPool<kernel_shape=[3, 3], dilations=[4, 4], auto_pad="SAME_UPPER">(x)'),
        (19, "N, 2, H, W", QDQ_TEMPLATE.format("AveragePool<kernel_shape=[3, 3], dilations=[1, 1]>(d)")),
        (14, "N, 2, H, W", QDQ_TEMPLATE.format("HardSwish(d)")),
        (29, "N, 2, H, W", QDQ_TEMPLATE.format("Relu(d)")),
        (29, "N, 2, H, W", "y = Mish(x)"),
    ],
)  # fmt: skip
def test_forms_from_real_models_run_on_cpu(opset, shape, nodes):
    proto = parse_model(
        f"g (float[{shape}] x) => (float[?, ?, ?, ?] y) {{ {nodes} }}", opset, **WEIGHTS
    )
    with (
        hal.compile(proto, backends=["cpu"]) as cpu,
        hal.compile(proto, backends=["reference"]) as reference,
    ):
        tolerance = 0.051 if "Quantize" in nodes else 1e-5
        np.testing.assert_allclose(
            cpu.run(X)["y"], reference.run(X)["y"], atol=tolerance, strict=True
        )


def test_known_bug_inside_a_subgraph_is_declined():
    text = """g (float[1, 4, 2, 2] x, bool c) => (float[1, 4, 2, 2] y) {
        y = If(c) <then_branch = a () => (float[1, 4, 2, 2] t) { t = LRN<size=2>(x) },
                   else_branch = b () => (float[1, 4, 2, 2] e) { e = Neg(x) }>
    }"""
    assert "odd size" in hal.explain(parse_model(text), backends=["cpu"]).declined[0].reason


def test_opset_limit_is_still_needed():
    kernels = [
        k for k in native.get_all_opkernel_def() if k.op_name == "QuantizeLinear" and not k.domain
    ]
    assert (
        max(k.version_range[0] for k in kernels)
        <= hal.get_backend("cpu").device.capabilities.opsets[1]
    )


@pytest.mark.parametrize("batch", ["N", 3])
def test_rotary_caches_are_broadcast_over_the_batch(batch):
    proto = parse_model(
        f"""g (float[{batch}, 2, 5, 8] x, float[1, 5, 4] cos, float[1, 5, 4] sin) => (float[{batch}, 2, 5, 8] y)
        {{ y = RotaryEmbedding(x, cos, sin) }}""",
        23,
    )
    rng = np.random.default_rng(0)
    x, angles = rng.random((3, 2, 5, 8), np.float32), rng.random((1, 5, 4), np.float32)
    y = hal.compile(proto, backends="cpu").run(
        {"x": x, "cos": np.cos(angles), "sin": np.sin(angles)}
    )["y"]
    rotated = (x[..., :4] + 1j * x[..., 4:]) * np.exp(1j * angles)
    np.testing.assert_allclose(y, np.concatenate([rotated.real, rotated.imag], -1), atol=1e-6)


@pytest.mark.parametrize("dynamic", [True, False])
def test_node_between_contrib_operators_runs_on_another_backend(register, dynamic):
    register(FakePlugin(supported_ops={"Neg"}, dynamic_shapes=dynamic))
    text = """g (float[N, 8] x) => (float[N, 8] y) {
        a = com.microsoft.QuickGelu<alpha = 1.0>(x)  b = Neg(a)  y = com.microsoft.QuickGelu<alpha = 1.0>(b) }"""
    compiled = hal.compile(parse_model(text, domains=', "com.microsoft": 1'), backends="fake,cpu")
    x = X[0, 0]
    b = -x / (1 + np.exp(-x))
    np.testing.assert_allclose(compiled.run(x)["y"], b / (1 + np.exp(-b)), atol=1e-6)
    assert [part.backend for part in compiled.plan.partitions] == ["cpu", "fake", "cpu"]


@pytest.mark.parametrize(
    ("operator", "dilation"),
    [("AveragePool<", 1), *product(["MaxPool<", "AveragePool<count_include_pad = 1,"], [1, 2])],
)
def test_ceil_mode_drops_a_window_that_starts_in_the_padding(operator, dilation):
    window = (
        f"kernel_shape = [3, 3], strides = [3, 3], pads = [0, 1, 1, 2], dilations = [{dilation}, 1]"
    )
    text = f"g (float[2, 2, 9, 8] x) => (y, size) {{ y = {operator} {window}, ceil_mode = 1>(x)  size = Shape(y) }}"
    actual, expected = (
        hal.compile(parse_model(text, 19), backends=b).run(X) for b in ("cpu", "reference")
    )
    np.testing.assert_allclose(actual["y"], expected["y"], atol=1e-6)
    assert tuple(actual["size"]) == actual["y"].shape == (2, 2, 3, 3)


@pytest.mark.parametrize(
    ("reason", "nodes"),
    [
        ("one to three axes", "v = Reshape(x, six)  y = GlobalAveragePool(v)"),
        ("one to three axes", "v = Reshape(x, six)  y = MaxPool<kernel_shape = [2, 2, 1, 2]>(v)"),
        ("only for images", 'v = Reshape(x, five)  y = GridSample<mode = "cubic">(v, grid)'),
        ("saturate=0", "y = Cast<to = 10, saturate = 0>(x)"),
        ("exclude_outside", 'y = Resize<mode = "linear", exclude_outside = 1>(x, , scales)'),
        ("antialias", "y = Resize<antialias = 1>(x, , scales)"),
        ("hidden_size", "v = Reshape(x, three)  y = RNN(v, one, one)"),
        ("float64", "v = Reshape(x, three)  d = Cast<to = 11>(v)  y = GRU<hidden_size = 1>(d, wide, wide)"),
    ],
)  # fmt: skip
def test_form_without_a_kernel_runs_on_the_next_backend(reason, nodes):
    weights = {
        "six": np.int64([2, 2, 3, 3, 2, 4]),
        "five": np.int64([2, 2, 3, 3, 8]),
        "three": np.int64([4, 72, 1]),
        "grid": X[..., :3].reshape(2, 2, 3, 3, 3) / 4,
        "scales": np.float32([1, 1, 2, 2]),
        "one": np.ones((1, 1, 1), np.float32),
        "wide": np.ones((1, 3, 1)),
    }
    proto = parse_model(f"g (float[2, 2, 9, 8] x) => (y) {{ {nodes} }}", 22, **weights)
    with hal.compile(proto, backends="cpu,reference") as compiled:
        assert reason in compiled.plan.declined[0].reason
        expected = hal.compile(proto, backends="reference").run(X)["y"]
        np.testing.assert_array_equal(compiled.run(X)["y"], expected, strict=True)


def test_operator_that_is_newer_than_the_models_opset_is_named():
    with pytest.raises(hal.UnsupportedError, match="Celu starts in opset 12, not 10"):
        hal.compile(
            parse_model("g (float[2] x) => (float[2] y) { y = Celu(x) }", 10), backends="cpu"
        )


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_unbind_in_pytorch_export_form(backend):
    text = """g (float[2, 2, 9, 8] x) => (y, size) {
        parts = SplitToSequence<axis = 2, keepdims = 0>(x, one)  y = SequenceAt(parts, one)  size = Shape(y) }"""
    outputs = hal.compile(parse_model(text, 17, one=np.int64(1)), backends=backend).run(X)
    np.testing.assert_array_equal(outputs["y"], X[:, :, 1], strict=True)
    assert tuple(outputs["size"]) == (2, 2, 8)
