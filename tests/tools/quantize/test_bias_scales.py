"""The int32 biases of channels whose weights are zero or nearly zero."""

import numpy as np
import pytest

import hal
from hal.plugin import Graph
from tests.tools.quantize.helpers import (
    IMAGE_SHAPE,
    KERNEL,
    MATRIX,
    VECTOR_SHAPE,
    build_model,
    compute_relative_error,
    make_normal,
    run_on_cpu,
)

# The input shape, the graph, the weights, and the index of the weights that are made small.
LAYERS = {
    "conv": (IMAGE_SHAPE, "y = Conv(x, c, b)", KERNEL, np.s_[:2]),
    "conv after pool": (IMAGE_SHAPE, "p = MaxPool<kernel_shape=[2,2]>(x) y = Conv(p, c, b)", KERNEL, np.s_[:2]),
    "transposed": (IMAGE_SHAPE, "y = ConvTranspose(x, c, b)", KERNEL, np.s_[:, :2]),
    "per-tensor scale": (IMAGE_SHAPE, "y = ConvTranspose<group=2>(x, c, b)", KERNEL[:, :2], np.s_[:]),
    "gemm": (VECTOR_SHAPE, "y = Gemm(x, c, b)", MATRIX[:, :4], np.s_[:, :2]),
    "tied weights": (IMAGE_SHAPE, "a = Conv(x, c, b) y = Conv(a, c, b)", KERNEL, np.s_[:2]),
}  # fmt: skip
BIAS = np.float32([1.3, -0.7, 0.2, 0.4])


@pytest.mark.parametrize("factor", [1e-9, 1e-30])
@pytest.mark.parametrize("name", LAYERS)
def test_integer_biases_leave_headroom_in_the_accumulator(name, factor):
    shape, body, weights, index = LAYERS[name]
    weights = weights.copy()
    weights[index] *= factor
    source, samples = build_model(shape, body, {"c": weights, "b": BIAS}), make_normal(8, *shape)
    quantized = hal.quantize(source, samples)
    layers = [op for op in Graph(quantized.ir).ops if op.type.startswith(("Conv", "Gemm"))]
    assert layers
    for op in layers:
        data, integer_weights, bias = op.inputs
        assert np.abs(bias.constant.astype(np.int64)).max() <= 2**30
        scales = np.multiply(data.quant.scales, integer_weights.quant.scales)
        np.testing.assert_allclose(bias.quant.scales, scales, rtol=1e-6)
        np.testing.assert_allclose((bias.constant * scales)[:2], BIAS[:2], rtol=1e-5)
    (expected,) = run_on_cpu(source, samples)
    assert compute_relative_error(run_on_cpu(quantized, samples)[0], expected) < 0.03


def test_a_channel_with_zero_weights_keeps_its_bias():
    weights = MATRIX[:, :4] / 100
    weights[:, :2] = 0
    source = build_model(VECTOR_SHAPE, "y = Gemm(x, c, b)", {"c": weights, "b": BIAS})
    samples = make_normal(20, *VECTOR_SHAPE) * 100
    (actual,) = run_on_cpu(hal.quantize(source, samples), samples)
    np.testing.assert_allclose(actual[0, :2], BIAS[:2], atol=0.02)
