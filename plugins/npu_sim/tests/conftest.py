import numpy as np
import onnx
import pytest

import hal
from tests import fakes

_NETWORK = """net (float[1, 24, 24, 3] x) => (float[1, 10] y, float[1, 16, 12, 12] features) {
    [planar] p = Transpose<perm = [0, 3, 1, 2]>(x)
    [stem] a = Conv<pads = [1, 1, 1, 1]>(p, w1, b1)  r = Relu(a)
    [depthwise] d = Conv<pads = [1, 1, 1, 1], group = 16>(r, w2)
    [pointwise] e = Conv(d, w3)
    [add] s = Add(e, r)
    [pool] features = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(s)
    [flatten] f = Flatten(features)
    [dense] g = Gemm(f, w4)
    [softmax] y = Softmax(g)
}"""


@pytest.fixture(scope="session")
def image():
    return np.random.default_rng(0).random((1, 24, 24, 3), np.float32)


@pytest.fixture(scope="session")
def float_network():
    rng = np.random.default_rng(0)
    shapes = {"w1": (16, 3, 3, 3), "b1": 16, "w2": (16, 1, 3, 3), "w3": (16, 16, 1, 1)}
    weights = {name: rng.standard_normal(shape, np.float32) / 4 for name, shape in shapes.items()}
    return fakes.parse_model(
        _NETWORK, w4=rng.standard_normal((2304, 10), np.float32) / 60, **weights
    )


@pytest.fixture(scope="session")
def network(float_network, image, tmp_path_factory):
    """The path of a small quantized network, with a branch and two outputs."""
    path = tmp_path_factory.mktemp("npu") / "network.onnx"
    hal.quantize(float_network, [{"x": image}]).save(path)
    onnx.checker.check_model(path)
    return path


@pytest.fixture
def compile_network(network):
    """A function that compiles `network` for npu_sim. Its keyword arguments are hints."""

    def compile_with_hints(options=None, **hints):
        options = {"backends": ["npu_sim"], "hints": {"npu_sim": hints}} | (options or {})
        return hal.compile(network, **options)

    return compile_with_hints
