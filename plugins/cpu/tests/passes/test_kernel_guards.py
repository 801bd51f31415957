"""The guards against ONNX Runtime's kernel bugs, over types, opsets, dynamic sizes and subgraphs."""

import itertools
import math

import numpy as np
import pytest

import hal
from hal import conformance
from hal.plugin import run_passes
from hal_cpu.passes.old_releases import is_old_release
from hal_cpu.passes.pipeline import PASSES
from tests.fakes import parse_model

BOTH_BACKENDS = pytest.mark.parametrize("backend", ["cpu", "reference"])
ONNX_TYPES = {"float32": "float", "float64": "double"}
LARGE = 2**53 + 1


def build_model(nodes, inputs, opset=17, *, dynamic=False, nested=False, outputs="y", **constants):
    """Return a model of `nodes`, which are in both branches of an If if `nested`."""
    declarations = []
    for name, x in inputs.items():
        sizes = ", ".join("?" * x.ndim if dynamic else map(str, x.shape))
        declarations.append(
            f"{ONNX_TYPES.get(x.dtype.name, x.dtype)}{f'[{sizes}]' * bool(sizes)} {name}"
        )
    if nested:
        declarations.append("bool condition")
        inputs["condition"] = np.array(True)
        branch = f"() => ({outputs}) {{ {nodes} }}"
        outputs = ", ".join(f"outer_{name}" for name in outputs.split(", "))
        nodes = f"{outputs} = If(condition) <then_branch = a {branch}, else_branch = b {branch}>"
    text = f"g ({', '.join(declarations)}) => ({outputs}) {{ {nodes} }}"
    return parse_model(text, opset, ', "ai.onnx.ml": 3, "com.microsoft": 1', **constants)


def run_nodes(backend, nodes, inputs, opset=17, **keywords):
    inputs = dict(inputs)
    proto = build_model(nodes, inputs, opset, **keywords)
    with hal.compile(proto, backends=backend, cache=False) as compiled:
        results = list(compiled.run(inputs).values())
    return results if len(results) > 1 else results[0]


def get_guarded_types(nodes, inputs, opset=17, **keywords):
    """Return the operator types of the graph after the passes."""
    model = hal.load(build_model(nodes, inputs, opset, **keywords), cache=False).ir.clone()
    run_passes(model, PASSES)
    return [node.op_type for node in model.graph]


@BOTH_BACKENDS
def test_edge_cases_of_the_kit_pass(backend):
    report = conformance.check(backend, cases=["edge"])
    declined = {result.operator for result in report.filter_results("declined")}
    expected = {"Einsum", "ReduceMean", "Resize"}
    expected |= {"Mod", "ReduceMax", "ReduceMin"} if is_old_release() else set()
    assert declined == (expected if backend == "cpu" else set())


DEQUANTIZE = "l = DequantizeLinear(a, scale, zero) r = DequantizeLinear(b, scale, zero)"
MICROSOFT = "y = com.microsoft."


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize(
    ("nodes", "left_shape", "right_shape", "opset"),
    [
        ("y = MatMulInteger(a, b, zero, zero)", "2 2 K", "K", 11),
        ("y = MatMulInteger(a, b, zero, zero)", "K", "2 K 3", 11),
        ("y = MatMulInteger(a, b, zero, zero)", "2 K", "K 3", 10),
        ("y = ConvInteger<group = 2>(a, b, zero, zero)", "1 2K 2", "2 K 1", 17),
        (f"{MICROSOFT}MatMulIntegerToFloat(a, b, scale, scale, zero, zero)", "2 K", "K 3", 17),
        (f"{MICROSOFT}QGemm<transA = 1>(a, scale, zero, b, scale, zero)", "K 2", "K 3", 17),
        (f"{DEQUANTIZE} y = MatMul(l, r)", "2 K", "K 3", 10),
        (f"{DEQUANTIZE} t = Transpose(r) y = MatMul(l, t)", "2 K", "3 K", 17),
        (f"{DEQUANTIZE} y = Gemm<transB = 1>(l, r)", "2 K", "3 K", 17),
    ],
)
def test_empty_inner_dimension_gives_zeros(nodes, left_shape, right_shape, opset, nested):
    def build_inputs(inner_size):
        sizes = {"K": inner_size, "2K": 2 * inner_size}
        shapes = (
            [int(sizes.get(s, s)) for s in text.split()] for text in (left_shape, right_shape)
        )
        return {name: np.full(shape, 4, np.uint8) for name, shape in zip("ab", shapes, strict=True)}

    constants = {"scale": np.float32(1), "zero": np.uint8(2)}
    proto = build_model(nodes, build_inputs(1), opset, dynamic=True, nested=nested, **constants)
    with hal.compile(proto, backends="cpu,reference" if opset == 10 else "cpu") as compiled:
        for inner_size in (5, 5, 5, 0, 1):
            extra = {"condition": np.array(True)} if nested else {}
            (y,) = compiled.run(build_inputs(inner_size) | extra).values()
            assert set(y.flat) == {4 * inner_size}


@pytest.mark.parametrize("right_shape", [(3,), (3, 2), (2, 3, 2)])
def test_empty_inner_dimension_of_unknown_rank_gives_zeros(right_shape):
    proto = parse_model("g (uint8[] a, uint8[] b) => (y) { y = MatMulInteger(a, b) }")
    a, b = np.ones((2, 3), np.uint8), np.ones(right_shape, np.uint8)
    with hal.compile(proto, backends="cpu") as compiled:
        for indices in ([0, 1, 2], [0, 1, 2], []):
            inputs = {"a": a.take(indices, 1), "b": b.take(indices, max(b.ndim - 2, 0))}
            expected = inputs["a"].astype(np.int32) @ inputs["b"]
            np.testing.assert_array_equal(compiled.run(inputs)["y"], expected, strict=True)


def test_reshape_of_an_empty_tensor_obeys_allowzero():
    nodes = "t = Reshape<allowzero = 1>(x, first) y = Reshape<allowzero = 1>(t, second)"
    y = run_nodes("cpu", nodes, {"x": np.zeros((2, 0, 3), np.float32)}, first=[6, 0], second=[0, 5])
    assert y.shape == (0, 5)


def test_reduction_of_an_empty_tensor_takes_a_negative_axis():
    inputs = {"x": np.zeros((0, 3), np.float32)}
    y = run_nodes("cpu", "y = ReduceSum(x, axes)", inputs, dynamic=True, axes=[-1])
    assert y.shape == (0, 1)


def test_int64_clip_orders_values_that_differ_in_bit_31():
    inputs = {"x": np.int64([-7, 1, 2**31] * 4)}
    y = run_nodes("cpu", "y = Clip(x, low, high)", inputs, low=np.int64(0), high=np.int64(5))
    assert y.tolist() == [0, 1, 5] * 4


def build_nan_matrix(dtype):
    x = np.where(np.eye(12, 11), np.nan, np.arange(11)).astype(dtype)
    x[-1, :2] = np.inf, -np.inf
    return x


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize(("opset", "nested"), [(7, False), (13, True), (18, False)])
def test_extreme_reductions_propagate_nan(dtype, opset, nested):
    x = build_nan_matrix(dtype)
    for operator, reduce in (("ReduceMax", np.max), ("ReduceMin", np.min)):
        call = "<keepdims = 0>(x, axes)" if opset >= 18 else "<keepdims = 0, axes = [-1]>(x)"
        y = run_nodes("cpu", f"y = {operator}{call}", {"x": x}, opset, nested=nested, axes=[-1])
        np.testing.assert_array_equal(y, reduce(x, 1), strict=True)


@pytest.mark.parametrize(("operator", "reduce"), [("ArgMax", np.argmax), ("ArgMin", np.argmin)])
def test_arg_reductions_select_nan(operator, reduce):
    x = build_nan_matrix("float32")
    y = run_nodes("cpu", f"y = {operator}<axis = 1, keepdims = 0>(x)", {"x": x})
    np.testing.assert_array_equal(y, reduce(x, 1))


@pytest.mark.parametrize("operator", ["ScatterElements", "ScatterND"])
def test_scatter_maximum_propagates_nan(operator):
    inputs = {"x": np.float32([1, np.nan, 1]), "updates": np.float32([np.nan, 2, 2, 2])}
    indices = np.int64([0, 0, 1, 2]).reshape((4, 1) if operator == "ScatterND" else 4)
    nodes = f'y = {operator}<reduction = "max">(x, indices, updates)'
    y = run_nodes("cpu", nodes, inputs, 18, indices=indices)
    np.testing.assert_array_equal(y, [np.nan, np.nan, 2])


@BOTH_BACKENDS
@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize(("opset", "nested"), [(8, False), (17, True)])
def test_max_pool_values_and_indices(backend, dtype, opset, nested):
    x = np.array([[[-np.inf, -np.inf, 1, np.nan, np.nan, 1, -np.inf, 2, np.inf, 0]]], dtype)
    nodes = "y, indices = MaxPool<kernel_shape = [2], strides = [2]>(x)"
    y, indices = run_nodes(backend, nodes, {"x": x}, opset, nested=nested, outputs="y, indices")
    np.testing.assert_array_equal(y.ravel(), [-np.inf, np.nan, np.nan, 2, np.inf])
    assert indices.ravel().tolist() == [0, 3, 4, 7, 8]


def test_max_pool_of_masked_features_returns_negative_infinity():
    nodes = "c = Conv(x, w) m = Where(mask, c, lowest) y = MaxPool<kernel_shape = [2]>(m)"
    inputs = {"x": np.ones((1, 1, 3), np.float32), "mask": np.array([True, False, False])}
    y = run_nodes("cpu", nodes, inputs, w=np.float32([[[2]]]), lowest=np.float32(-np.inf))
    assert y.ravel().tolist() == [2, -np.inf]


@pytest.mark.parametrize(("dtype", "lowest"), [("float32", -95), ("float64", -700)])
@pytest.mark.parametrize(("opset", "nested"), [(7, False), (17, True)])
def test_logarithm_of_sigmoid_is_accurate(dtype, lowest, opset, nested):
    x = np.array([lowest, -30, -17, 0, 30, np.inf], dtype)
    nodes = "s = Sigmoid(x) t = Transpose(s) y = Log(t)"
    y = run_nodes("cpu", nodes, {"x": x}, opset, nested=nested)
    np.testing.assert_allclose(y, -np.logaddexp(0, -x), atol=1e-3)


def normalize_instances(x):
    return (x - x.mean()) / np.sqrt(x.var() + 1e-5)


@BOTH_BACKENDS
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    ("node", "opset", "compute_expected"),
    [
        ("ReduceMean<axes = [2]>(x)", 11, lambda x: x.mean(2, keepdims=True)),
        ("ReduceLogSum(x)", 17, lambda x: np.log(x.sum())),
        ("GlobalAveragePool(x)", 7, np.mean),
        ("GlobalLpPool(x)", 17, np.linalg.norm),
        ("Softmax<axis = 2>(x)", 17, lambda x: np.exp(x) / np.exp(x).sum(2, keepdims=True)),
        ("Softmax<axis = 2>(x)", 11, lambda x: np.exp(x) / np.exp(x).sum()),
        ("LpNormalization<axis = 2, p = 1>(x)", 17, lambda x: x / x.sum(2, keepdims=True)),
        ("InstanceNormalization(x, one, one)", 17, lambda x: normalize_instances(x) + 1),
        ("RMSNormalization<axis = 2>(x, one)", 23, lambda x: x / np.sqrt(np.mean(x * x) + 1e-5)),
        ('Einsum<equation = "abij->j">(x)', 17, lambda x: x.sum((0, 1, 2))),
    ],
)
def test_long_sums_are_accurate(backend, dynamic, node, opset, compute_expected):
    x = np.full((1, 1, 500_000, 2), 0.3, np.float32)
    x[0, 0, 0] = 1.5
    y = run_nodes(backend, f"y = {node}", {"x": x}, opset, dynamic=dynamic, one=np.float32([1]))
    np.testing.assert_allclose(y, compute_expected(x.astype(np.float64)), rtol=2e-5)


def test_large_average_pool_is_accurate():
    x = np.full((1, 1, 1000, 1000), 0.3, np.float32)
    nodes = """y = AveragePool<kernel_shape = [1000, 1000], pads = [0, 500, 0, 0],
        strides = [1, 500], count_include_pad = 1>(x)"""
    np.testing.assert_allclose(run_nodes("cpu", nodes, {"x": x}).ravel(), [0.15, 0.3], rtol=2e-5)


@BOTH_BACKENDS
@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("exponent_type", ["int32", "int64", "float32"])
def test_int64_powers_are_exact(backend, nested, exponent_type):
    inputs = {
        "x": np.int64([3, LARGE, -1, 2, -1]),
        "e": np.array([39, 1, -3, -1, 200], exponent_type),
    }
    y = run_nodes(backend, "y = Pow(x, e)", inputs, nested=nested)
    assert y.tolist() == [3**39, LARGE, -1, 0, 1]


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(("opset", "nested"), [(7, False), (11, True), (18, False)])
def test_int64_reductions_are_exact(dynamic, opset, nested):
    x = np.int64([[3**7, -(3**6), 7], [3**9, 3**7, 3**5]])
    for operator, inputs, expected in (
        ("ReduceProd", x, math.prod(x.ravel().tolist())),
        ("ReduceSum", x - 2**60, int(x.sum()) - 6 * 2**60),
        ("ReduceMean", x * 0 - 2**62 - 1, -(2**62) - 1),
    ):
        backends = "cpu" if operator == "ReduceSum" else "cpu,reference"
        y = run_nodes(
            backends, f"y = {operator}(x)", {"x": inputs}, opset, dynamic=dynamic, nested=nested
        )
        assert y.tolist() == [[expected]]


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize("transform", ["asymmetric", "half_pixel", "half_pixel_symmetric"])
def test_resize_that_keeps_its_shape_applies_its_scales(mode, transform):
    inputs = {"x": np.random.default_rng(0).random((2, 3, 4, 5), np.float32)}
    inputs["scales"] = np.float32([1.22, 1.17])
    nodes = f"""y = Resize<mode = "{mode}", coordinate_transformation_mode = "{transform}",
        axes = [2, -1]>(x, "", scales)"""
    actual, expected = (run_nodes(b, nodes, inputs, 19, dynamic=True) for b in ("cpu", "reference"))
    np.testing.assert_allclose(actual, expected, atol=1e-5, strict=True)


@pytest.mark.parametrize(("operator", "opset"), [("Upsample", 9), ("Resize", 10)])
def test_old_resizes_that_keep_their_shape_apply_their_scales(operator, opset):
    inputs = {"x": np.arange(5, dtype=np.float32).reshape(1, 1, 1, 5)}
    nodes, scales = f'y = {operator}<mode = "linear">(x, scales)', np.float32([1, 1, 1, 1.125])
    y = run_nodes("cpu", nodes, inputs, opset, scales=scales)
    np.testing.assert_allclose(y.ravel(), np.arange(5) / 1.125, atol=1e-5)


@pytest.mark.parametrize("transform", ["NONE", "LOGISTIC", "SOFTMAX"])
@pytest.mark.parametrize("labels", [["a"], ["a", "b"], ["a", "b", "c"]])
def test_tree_labels_have_the_highest_score(transform, labels):
    forms = itertools.product(
        ([0, 0], [1, 1], [0, 1])[: 3 if labels[1:] else 1],
        ([0.25, 0.75], [-0.25, 0.375]),
        ("", f"base_values = {[0.125, -0.5, 0.25][: len(labels)]},"),
    )
    for class_ids, weights, base_values in forms:
        nodes = f"""y, scores = ai.onnx.ml.TreeEnsembleClassifier<{base_values}
            nodes_treeids = [0, 0, 0], nodes_nodeids = [0, 1, 2], nodes_featureids = [0, 0, 0],
            nodes_modes = ["BRANCH_LEQ", "LEAF", "LEAF"], nodes_values = [0.5, 0.0, 0.0],
            nodes_truenodeids = [1, 0, 0], nodes_falsenodeids = [2, 0, 0],
            class_treeids = [0, 0], class_nodeids = [1, 2], class_ids = {class_ids},
            class_weights = {weights}, post_transform = "{transform}",
            classlabels_strings = {str(labels).replace("'", '"')}>(x)"""
        (y, scores), (reference_y, reference_scores) = (
            run_nodes(backend, nodes, {"x": np.int64([[0], [1]])}, outputs="y, scores")
            for backend in ("cpu", "reference")
        )
        assert y.tolist() == reference_y.tolist() == [labels[i] for i in scores.argmax(1)]
        np.testing.assert_allclose(scores, reference_scores, atol=1e-6, strict=True)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    "nodes",
    [
        "s = Sigmoid(c) m = Mul(c, s) p = MaxPool<kernel_shape = [2, 2]>(m) y = Conv(p, w)",
        "s = Sigmoid(c) m = Mul(c, s) y = Add(m, c)",
        "y = Softmax(c)",
        "m = ReduceMax(c) d = Div(c, m) y = QuantizeLinear(d, step)",
        """s = Shape(c) n = Abs(s) u = Reshape(c, n) b = Add(u, scale) q = Mul(b, b)
        y = ReduceMean<axes = [-1]>(q)""",
        "s = Shape(c) p = ReduceProd(s) n = ReduceSum(s) y = Add(p, n)",
        """m = ReduceMean<axes = [-1]>(c) d = Sub(c, m) q = Mul(d, d) v = ReduceMean<axes = [-1]>(q)
        r = Sqrt(v) n = Div(d, r) y = Mul(n, scale)""",
    ],
)
def test_common_layers_get_no_guard(nodes, dynamic):
    nodes, inputs = f"c = Conv(x, w) {nodes}", {"x": np.ones((1, 2, 8, 8), np.float32)}
    constants = {"w": np.ones((2, 2, 1, 1), np.float32), "scale": np.ones(8, np.float32)}
    constants["step"] = np.float32(1)
    guarded_types = get_guarded_types(nodes, inputs, dynamic=dynamic, **constants)
    assert len(guarded_types) == nodes.count(" = ") - nodes.count(" = [")
