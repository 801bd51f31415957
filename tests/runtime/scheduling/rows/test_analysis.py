"""The static proof that `max_batch` relies on: forms that it must admit and must refuse."""

import numpy as np
import pytest

import hal
from hal.runtime.scheduling.rows.analysis import find_row_dependence
from tests import real_models
from tests.fakes import parse_model

CONSTANTS = {
    "zero": 0,
    "one": 1,
    "axis0": [0],
    "axis1": [1],
    "axis2": [2],
    "rest": [-1],
    "width": [4],
    "matrix": np.ones((4, 4), np.float32),
    "token": np.ones((1, 1, 4), np.float32),
    "table": np.ones((1, 9, 4), np.float32),
    "gates": np.ones((1, 4, 4), np.float32),
    "scale": np.float32(0.5),
    "scales": np.float32([1, 2]),
    "stretch": np.float32([1, 1, 2]),
}
SIZES = """dims = Shape(x)  n = Gather(dims, axis0)  s = Gather(dims, axis1)
    count = Gather(dims, zero)  length = Gather(dims, one)"""
LOOP = """y = Loop(%s, "", x) <body = body (int64 i, bool go, float[?, ?, ?] a) => (bool on, b) {
    on = Identity(go)  %s }>"""
SCAN = """first = ReduceSum<keepdims=0>(x, %s)
    last, y = Scan<num_scan_inputs=1, scan_input_axes=[%d], scan_output_axes=[%d],
        body = body (float[?, ?] state, float[?, ?] item) => (total, copy) {
            total = Add(state, item)  copy = Identity(total) }>(%s, x)"""
IF = """c = Greater(%s, one)
    y = If(c) <then_branch = t () => (u) { %s }, else_branch = e () => (v) { v = Neg(x) }>"""
LOOKUP = """best = ArgMax<axis=1, keepdims=0>(ids)  rows = Range(zero, count, one)
    offsets = Mul(rows, %s)  indices = Add(offsets, %s)  flat = Flatten<axis=2>(x)
    [bad] y = Gather(flat, indices)"""

INDEPENDENT = {
    "merged_axes": """k = Concat<axis=0>(rest, width)  a = Reshape(x, k)  b = MatMul(a, matrix)
        m = Concat<axis=0>(n, s, width)  y = Reshape(b, m)""",
    "time_major_merged_axes": """t = Transpose<perm=[1, 0, 2]>(x)  a = Flatten<axis=2>(t)
        m = Concat<axis=0>(s, n, width)  b = Reshape(a, m)  y = Transpose<perm=[1, 0, 2]>(b)""",
    "class_token": """k = Concat<axis=0>(n, rest, rest)  is_kept = Equal(k, rest)
        m = Where(is_kept, axis1, k)  t = Expand(token, m)  y = Concat<axis=1>(t, x)""",
    "position_embedding": """p = Slice(table, axis0, s, axis1)  a = Add(x, p)
        m = Concat<axis=0>(rest, s, width)  y = Reshape(a, m)""",
    "attention": """scores = Einsum<equation="bqd,bkd->bqk">(x, x)  p = Softmax(scores)
        y = MatMul(p, x)""",
    "quantized": "q = QuantizeLinear(x, scale)  y = DequantizeLinear(q, scale)",
    "recurrent": """t = Transpose<perm=[1, 0, 2]>(x)  m = Concat<axis=0>(axis1, n, width)
        h = ConstantOfShape(m)  all, last = RNN<hidden_size=4>(t, gates, gates, "", "", h)
        y = Squeeze(last, axis0)""",
    "nearest_resize": 'y = Resize(x, "", stretch)',
    "own_row_lookup": LOOKUP % ("length", "best"),
    "loop": LOOP % ("length", "b = Softmax<axis=1>(a)"),
    "scan": SCAN % ("axis1", 1, 1, "first"),
    "branch_on_length": IF % ("length", "u = Abs(x)"),
}
DEPENDENT = {
    "softmax": "[bad] y = Softmax<axis=0>(x)",
    "cumulative_sum": "[bad] y = CumSum(x, zero)",
    "sort": "[bad] y, order = TopK<axis=0>(x, n)",
    "first_row": "[bad] a = Gather(x, axis0)  y = Add(x, a)",
    "rows_by_content": "i = ArgMax<axis=1, keepdims=0>(ids)  [bad] y = Gather(x, i)",
    "lookup_in_any_row": "i = Gather<axis=1>(ids, zero) " + LOOKUP % ("length", "i"),
    "lookup_with_wrong_stride": LOOKUP % ("one", "best"),
    "row_pairs": '[bad] p = Einsum<equation="aij,bij->ab">(x, x)  y = ReduceSum(p, axis1)',
    "reshape_across_rows": """t = Transpose<perm=[1, 0, 2]>(x)  [bad] y = Reshape(t, dims)""",
    "batch_size_as_value": "f = Cast<to=1>(count)  [bad] y = Div(x, f)",
    "row_index_as_value": "r = Range(zero, count, one)  [bad] y = Cast<to=1>(r)",
    "table_by_row_index": "[bad] p = Slice(table, axis0, n, axis1)  y = Squeeze(p, axis0)",
    "interpolation_of_every_axis": '[bad] y = Resize<mode="linear">(x, "", stretch)',
    "pool_indices": "[bad] values, y = MaxPool<kernel_shape=[1]>(x)",
    "scale_per_row": "[bad] y = QuantizeLinear<axis=0>(x, scales)",
    "dynamic_quantization": "[bad] y, step, offset = DynamicQuantizeLinear(x)",
    "time_on_the_batch_axis": "[bad] all, last = RNN<hidden_size=4>(x, gates, gates)"
    "  y = Identity(all)",
    "shared_noise": "[bad] noise = RandomNormal<shape=[4]>()  y = Add(x, noise)",
    "squeeze_all": "[bad] y = Squeeze(x)",
    "data_dependent_shape": "[bad] y = NonZero(x)",
    "custom_operator": "[bad] y = acme.Mystery(x)",
    "inside_loop": LOOP % ("length", "[bad] m = ReduceMax(a, axis0)  b = Max(a, m)"),
    "trip_count": "[bad] " + LOOP % ("count", "b = Neg(a)"),
    "axes_swapped_by_loop": "[bad] " + LOOP % ("length", "b = Transpose<perm=[1, 0, 2]>(a)"),
    "scan_over_rows": (SCAN % ("axis1", 0, 0, "matrix")).replace("last,", "[bad] last,"),
    "inside_branch": IF % ("length", "[bad] m = ReduceMax(x, axis0)  u = Max(x, m)"),
    "branch_on_batch_size": (IF % ("count", "u = Abs(x)")).replace("y =", "[bad] y ="),
}


def analyze_model(source):
    loaded = hal.load(source)
    return find_row_dependence(
        loaded.read_graph(), {desc.name: desc.shape for desc in loaded.inputs}
    )


def build_model(nodes):
    text = f"f (float[N, S, 4] x, int64[N, S] ids) => (y) {{ {SIZES} {nodes} }}"
    return parse_model(text, domains=', "acme": 1', **CONSTANTS)


@pytest.mark.parametrize("name", INDEPENDENT)
def test_independent_rows_are_admitted(name):
    proto, rng = build_model(INDEPENDENT[name]), np.random.default_rng(0)
    assert analyze_model(proto) is None
    inputs = {"x": rng.random((3, 5, 4), np.float32), "ids": rng.integers(0, 99, (3, 5))}
    with hal.compile(proto, backends=["cpu"]) as compiled:
        rows = [compiled.run({k: v[[row]] for k, v in inputs.items()})["y"] for row in range(3)]
        np.testing.assert_allclose(compiled.run(inputs)["y"], np.concatenate(rows), rtol=1e-5)


@pytest.mark.parametrize("name", DEPENDENT)
def test_dependent_rows_are_refused_with_the_node(name):
    assert "node 'bad'" in analyze_model(build_model(DEPENDENT[name]))


def test_softmax_before_opset_13_covers_all_later_axes():
    text = """f (float[N, 4] x) => (float[N, 4] y) {
        t = Transpose(x)  [bad] p = Softmax<axis=0>(t)  y = Transpose(p) }"""
    assert analyze_model(parse_model(text, opset=13)) is None
    assert "node 'bad'" in analyze_model(parse_model(text, opset=12))


def test_a_scikit_learn_classifier_is_admitted():
    text = """f (float[N, 2] x) => (int64[N] label, seq(map(int64, float)) probabilities) {
        a = ai.onnx.ml.Scaler<offset=[0.0], scale=[2.0]>(x)
        index, scores = ai.onnx.ml.LinearClassifier<
            classlabels_ints=[0, 1], coefficients=[1.0, 0.0, 0.0, 1.0], intercepts=[0.0, 0.0]>(a)
        labels = ai.onnx.ml.ArrayFeatureExtractor(classes, index)  label = Reshape(labels, rest)
        probabilities = ai.onnx.ml.ZipMap<classlabels_int64s=[4, 5]>(scores) }"""
    proto = parse_model(text, domains=', "ai.onnx.ml": 1', classes=[4, 5], rest=[-1])
    with hal.compile(proto, backends=["cpu"], max_batch=4) as compiled:
        futures = [compiled.submit([[1.0, value]]) for value in (0.0, 2.0)]
        assert [future.result()["label"].tolist() for future in futures] == [[4], [5]]


@pytest.mark.parametrize("name", ["ad01_int8", "kws_hybrid", "kws_int8", "resnet8_f32"])
def test_tflite_models_are_admitted(test_data, name):
    assert analyze_model(test_data / "tflite" / f"{name}.tflite") is None


@pytest.mark.download
@pytest.mark.parametrize("name", ["resnet18", "mobilenetv2", "minilm"])
def test_real_models_are_admitted(name):
    assert analyze_model(real_models.get_model_path(name)) is None
