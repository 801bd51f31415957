"""The kernels that replace those of `onnx.reference`. The conformance kit tests them further."""

import copy
import math
import tracemalloc

import numpy as np
import onnxruntime as ort
import pytest

import hal
from hal.conformance.cases.onnx_nodes import load_onnx_tests
from hal.ops.kernels import Evaluator, evaluate_node, is_implemented
from tests.fakes import parse_model

RNG = np.random.default_rng(0)
IMAGE = RNG.standard_normal((1, 2, 5, 6), np.float32)
LOOP = """(float[2] x, int64 n) => (float[2] y, float[?, 2] all) {
    y, all = Loop(n, "", x) <body = b (int64 i, bool c, float[2] a) => (bool d, float[2] z, float[2] s) {
        d = Identity(c)  z = Add(a, x)  s = Neg(z)
    }>
}"""
SCAN = """(float[3] s, float[3, 3] x) => (float[3] e, float[3, 3] y) {
    e, y = Scan(s, x) <%s, num_scan_inputs = 1, body = b (float[3] a, float[3] row) => (float[3] z, float[3] o) {
        t = Mul(a, s)  z = Add(t, row)  o = Neg(z)
    }>
}"""
SCAN_FEED = {"s": IMAGE[0, 1, 0, :3], "x": IMAGE[0, 0, :3, :3].copy()}


def format_image_graph(nodes):
    return f"(float[1, 2, 5, 6] x) => (float[?, ?, ?, ?] y) {{ {nodes} }}"


@pytest.mark.parametrize(
    ("opset", "text", "feed"),
    [
        (11, format_image_graph("y = Softmax(x)"), {}),
        (11, format_image_graph("y = LogSoftmax<axis=2>(x)"), {}),
        (9, format_image_graph("y = BatchNormalization(x, two, two, two, two)"), {}),
        (7, format_image_graph("y = Upsample<scales=[1.0, 1.0, 2.0, 1.5]>(x)"), {}),
        (9, format_image_graph('y = Upsample<mode="linear">(x, up)'), {}),
        (10, format_image_graph("y = Resize(x, down)"), {}),
        (11, format_image_graph('y = Resize<coordinate_transformation_mode="tf_half_pixel_for_nn">(x, none, up)'), {}),
        (12, format_image_graph('y = MaxPool<kernel_shape=[2, 2], strides=[2, 2], auto_pad="SAME_LOWER">(x)'), {}),
        (22, format_image_graph("y = AveragePool<kernel_shape=[3, 3], strides=[2, 2], pads=[1, 1, 1, 1], ceil_mode=1, count_include_pad=1>(x)"), {}),
        (17, "(float[1, 30] x, int64 n) => (float[?, ?, ?, ?] y) { y = STFT(x, n, up) }", {"x": IMAGE[0, :1].reshape(1, 30), "n": np.array(3)}),
        (21, LOOP, {"x": np.float32([1, 2]), "n": np.array(3)}),
        (21, LOOP, {"x": np.float32([1, 2]), "n": np.array(0)}),
        (21, SCAN % "scan_input_directions = [1], scan_output_axes = [-1]", SCAN_FEED),
        (11, SCAN % "scan_output_directions = [1], scan_input_axes = [1]", SCAN_FEED),
    ],
)  # fmt: skip
def test_old_opsets_and_rare_attributes_match_onnx_runtime(opset, text, feed):
    weights = {"two": [0.5, 2], "up": [1, 1, 2, 3], "down": [1, 1, 0.6, 0.5], "none": []}
    used_weights = {
        name: np.float32(values) for name, values in weights.items() if f" {name}" in text
    }
    proto, feed = parse_model(f"g {text}", opset, **used_weights), feed or {"x": IMAGE}
    expected = ort.InferenceSession(proto.SerializeToString()).run(None, feed)
    for actual_output, expected_output in zip(
        Evaluator(proto).compute(feed), expected, strict=True
    ):
        np.testing.assert_allclose(actual_output, expected_output, atol=1e-5, strict=True)


def generate_normal(*shape):
    return RNG.standard_normal(shape, np.float32)


REGIONS = {"x": generate_normal(2, 3, 9, 11), "r": np.float32([[1, 2, 20, 9], [-9, -9, 3, 30], [4, 4, 4, 4]]), "i": np.int64([1, 0, 1])}  # fmt: skip


@pytest.mark.parametrize(
    ("opset", "node", "feed"),
    [
        (10, "RoiAlign<output_height=2, output_width=3, spatial_scale=0.5>", REGIONS),
        (16, "RoiAlign<output_height=2, output_width=3>", REGIONS),
        (16, 'RoiAlign<output_width=3, mode="max", sampling_ratio=1>', REGIONS),
        (19, "DeformConv<group=2, offset_group=3, strides=[2, 1], dilations=[1, 2], pads=[1, 0, 2, 1]>",
            {"x": generate_normal(2, 6, 5, 7), "w": generate_normal(4, 3, 3, 2), "o": 2 * generate_normal(2, 36, 3, 6), "b": generate_normal(4), "m": generate_normal(2, 18, 3, 6)}),
        (11, "OneHot", {"i": np.float32([1.5, -1]), "d": np.float32([3]), "v": np.float32([2, 5])}),
        (15, "Pow", {"x": generate_normal(5), "e": np.array(3)}),
        (15, "Pow", {"x": generate_normal(5), "e": np.float32([[2]])}),
        (21, "Conv<pads=[1, 1, 1, 1]>", {"x": generate_normal(2, 16, 150, 130), "w": generate_normal(1, 16, 3, 3) / 9}),
    ],
)  # fmt: skip
def test_kernels_match_onnx_runtime(opset, node, feed):
    type_names = {np.dtype("f4"): "float", np.dtype("i8"): "int64"}
    inputs = ", ".join(f"{type_names[x.dtype]}[] {name}" for name, x in feed.items())
    proto = parse_model(f"g ({inputs}) => (float[] y) {{ y = {node}({', '.join(feed)}) }}", opset)
    (expected,) = ort.InferenceSession(proto.SerializeToString()).run(None, feed)
    np.testing.assert_allclose(Evaluator(proto).compute(feed)[0], expected, atol=1e-5, strict=True)


def measure_peak_bytes(function):
    tracemalloc.start()
    function()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def test_convolution_bounds_its_im2col_memory():
    proto = parse_model(
        "g (float[] x) => (float[] y) { y = Conv(x, w) }", w=generate_normal(1, 4, 7, 7)
    )
    x = np.ones((1, 4, 400, 400), np.float32)
    assert measure_peak_bytes(lambda: Evaluator(proto).compute({"x": x})) < 49 * x.nbytes / 5


def test_reference_backend_does_not_copy_weights():
    table = generate_normal(2000, 1000)
    proto = parse_model("g (int64 i) => (float[1000] y) { y = Gather(w, i) }", w=table)
    loaded, options = hal.load(proto.SerializeToString()), {"backends": "reference", "cache": False}
    assert (hal.compile(loaded, **options).run(7)["y"] == table[7]).all()
    assert measure_peak_bytes(lambda: hal.compile(loaded, **options).run(7)) < table.nbytes / 2


def test_erf_is_accurate_to_rounding_error():
    x = np.float32([*np.linspace(-5, 5, 20001), 1e-30, np.inf, -np.inf, np.nan])
    node = parse_model("g (float x) => (float y) { y = Erf(x) }").graph.node[0]
    exact = np.array([math.erf(value) for value in x.tolist()])
    np.testing.assert_allclose(evaluate_node(node, {"": 21}, {"x": x})[0], exact, rtol=2e-7)
    np.testing.assert_array_equal(evaluate_node(node, {"": 21}, {"x": x.astype(float)})[0], exact)


def test_node_is_evaluated_in_its_own_opset():
    node = parse_model("g (float x) => (float y) { y = Unsqueeze<axes=[1]>(x) }", 11).graph.node[0]
    assert evaluate_node(node, {"": 11}, {"x": np.zeros(3)})[0].shape == (3, 1)
    assert (is_implemented("", "Scan", 8), is_implemented("", "Scan", 9)) == (False, True)


def test_float16_sums_are_rounded_once():
    proto = parse_model(
        "g (float16[N, 2] x) => (float16[1, 2] y) { y = ReduceSum<axes=[0]>(x) }", 11
    )
    (y,) = Evaluator(proto).compute({"x": np.ones((4096, 2), np.float16)})
    assert (y.dtype, y.tolist()) == (np.float16, [[4096, 4096]])


def test_values_are_freed_after_their_last_use():
    nodes = " ".join(f"x{i + 1} = Neg(x{i})" for i in range(20))
    evaluator = Evaluator(parse_model(f"g (float[N] x0) => (float[N] x20) {{ {nodes} }}"))
    x = np.ones(1 << 18, np.float32)
    assert measure_peak_bytes(lambda: evaluator.compute({"x0": x})) < 4 * x.nbytes


def test_reduce_sum_square_preserves_an_integer_type():
    text = "g (int32[3] x) => (y) { s = ReduceSumSquare(x)  y = Add(s, x) }"
    (y,) = Evaluator(parse_model(text)).compute({"x": np.int32([1, 2, 3])})
    np.testing.assert_array_equal(y, np.int32([15, 16, 17]), strict=True)


@pytest.mark.slow
def test_tree_ensemble_with_post_transform_is_declined():
    (tree,) = (c.model for c in load_onnx_tests() if c.name.endswith("ensemble_single_tree"))
    tree = copy.deepcopy(tree)
    assert not hal.explain(tree, backends="reference").unsupported
    next(a for a in tree.graph.node[0].attribute if a.name == "post_transform").i = 1
    assert "post_transform" in hal.explain(tree, backends="reference").declined[0].reason


def test_cumsum_accepts_an_axis_of_rank_one():
    proto = parse_model("g (float[2, 2] x) => (y) { y = CumSum(x, axis) }", axis=np.int64([1]))
    (y,) = Evaluator(proto).compute({"x": np.float32([[1, 2], [3, 4]])})
    np.testing.assert_array_equal(y, [[1, 3], [3, 7]])
