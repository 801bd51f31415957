"""Models from ONNX Runtime's quantizer, and matrix products with int32 outputs."""

from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from onnxruntime import quantization as ort

import hal
from plugins.npu_sim.tests.qdq import run_on_npu, run_unoptimized
from tests import fakes

NETWORK = """net (float[1, 3, 8, 8] x) => (float[1, 6] y) {
    a = Conv<pads = [1, 1, 1, 1]>(x, w1, b1)  l = LeakyRelu<alpha = 0.2>(a)  s = Sigmoid(a)
    m = Mul(l, s)  r = Add(m, a)  c = Concat<axis = 1>(r, l)
    p = AveragePool<kernel_shape = [2, 2]>(c)  g = GlobalAveragePool(p)  f = Flatten(g)
    d = Gemm<transB = 1>(f, w2, b2)  e = MatMul(d, w3)  y = Softmax(e)
}"""
SIGNED, UNSIGNED = ort.QuantType.QInt8, ort.QuantType.QUInt8


@pytest.mark.parametrize("form", [ort.QuantFormat.QOperator, ort.QuantFormat.QDQ])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"per_channel": True, "activation_type": UNSIGNED},
        {"per_channel": True, "activation_type": UNSIGNED, "weight_type": UNSIGNED},
    ],
)
def test_a_quantized_network_runs_entirely_on_the_npu(form, options, tmp_path):
    rng = np.random.default_rng(0)
    shapes = {"w1": (4, 3, 3, 3), "b1": 4, "w2": (5, 8), "b2": 5, "w3": (5, 6)}
    weights = {name: rng.standard_normal(shape, np.float32) / 3 for name, shape in shapes.items()}
    feeds = [{"x": x} for x in rng.standard_normal((4, 1, 3, 8, 8), np.float32)]
    reader = SimpleNamespace(get_next=iter([*feeds, None]).__next__)
    onnx.save(fakes.parse_model(NETWORK, **weights), path := tmp_path / "m.onnx")
    ort.quantize_static(path, path, reader, form, **options)
    model = onnx.load(path)
    np.testing.assert_allclose(
        run_on_npu(model, feeds[0]), run_unoptimized(model, feeds[0]), atol=0.01
    )


@pytest.mark.parametrize("sram_kib", [1, 512])
@pytest.mark.parametrize("dtype", ["int8", "uint8"])
def test_integer_sums_are_exact(dtype, sram_kib):
    rng = np.random.default_rng(0)
    x, w, zeros = (rng.integers(0, 256, s).astype(dtype) for s in ((2, 7, 900), (900, 21), 21))
    text = f"g ({dtype}[2, 7, 900] x) => (int32[2, 7, 21] y) {{ y = MatMulInteger(x, w, a, b) }}"
    model = fakes.parse_model(text, w=w, a=np.array(9, dtype), b=zeros)
    expected = (x.astype(int) - 9) @ (w.astype(int) - zeros)
    np.testing.assert_array_equal(run_on_npu(model, {"x": x}, sram_kib=sram_kib)[0], expected)


def test_a_dynamic_zero_point_is_declined():
    text = """g (float[2, 4] x) => (int32[2, 3] y) {
        q, s, z = DynamicQuantizeLinear(x)  y = MatMulInteger(q, w, z) }"""
    plan = hal.explain(
        fakes.parse_model(text, w=np.ones((4, 3), np.int8)), backends=["npu_sim", "cpu"]
    )
    assert "its zero point must be constant" in [group.reason for group in plan.declined]
