"""Graphs that ONNX Runtime's optimizers would miscompile, compared with onnx's evaluator."""

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

import hal
from hal_cpu import compiler
from hal_cpu.ort.optimizers import ALLOWED_OPTIMIZERS, discovery
from hal_cpu.ort.session import ort
from tests.fakes import parse_model

RNG = np.random.default_rng(0)
X = RNG.standard_normal((4, 4, 4), np.float32)
WEIGHTS = {
    "row": RNG.standard_normal(4, np.float32),
    "column": RNG.standard_normal((4, 1), np.float32),
    "bytes": RNG.integers(-60, 60, (4, 4), np.int8),
    "ones": np.ones((1, 1, 1, 1), np.float32),
    "tall": np.ones((1, 1, 1, 4), np.float32),
    "kernel": RNG.standard_normal((4, 4, 1), np.float32),
    "halves": np.eye(4, dtype=np.float16),
    "two": np.float32(2),
    "four": np.float32(4),
    "small": np.float32(0.01),
    "scales": np.float32([2, 3]),
    "pads": np.int64([1, 2]),
    "first": np.int64([0]),
    "end": np.int64([2**63 - 1]),
    "step": np.int64([2]),
    "one": np.float32(1),
    "half": np.float32(0.5),
    "root2": np.float32(2**0.5),
    "minus_one": np.int64(-1),
    "three": np.int64(3),
    "edges": np.int64([0, 0, 1, 0, 0, 1]),
    "wide_one": np.float64(1),
    "none": np.int64([0, 4, 4]),
}
NORM = """m = ReduceMean<axes = [-1]>(x)  d = Sub(x, m)  p = Pow(d, two)  v = ReduceMean<axes = [-1]>(p)
    e = Add(v, small)  s = Sqrt(e)  n = Div(d, s)  g = Mul(n, row)  y = Add(g, row)"""
INTEGERS = """q, s, z = DynamicQuantizeLinear(x)  i = MatMulInteger(q, bytes, z)  c = Cast<to = 1>(i)
    k = Mul(s, small)  m = Mul(c, k)  y = Add(m, row)"""
RMS_NORM = """p = Pow(x, two)  v = ReduceMean<axes = [-1]>(p)  e = Add(v, small)  s = Sqrt(e)
    r = Div(one, s)  n = Mul(x, r)  y = Mul(row, n)"""
GELU = "d = Div(x, root2)  e = Erf(d)  a = Add(e, one)  m = Mul(x, a)  y = Mul(m, half)"
BETWEEN = "a = Transpose<perm = [2, 0, 1]>(x)  b = {}  y = Transpose<perm = [1, 2, 0]>(b)"
CASES = {
    "a transposed matrix times a vector": "t = Transpose<perm = [0, 2, 1]>(x)  y = MatMul(t, row)",
    "a float16 product of a swapped batch": """h = Cast<to = 10>(x)  t = Transpose<perm = [1, 0, 2]>(h)
        m = MatMul(t, halves)  y = Cast<to = 1>(m)""",
    "a cast between a swap and a product": """d = Cast<to = 11>(x)  s = Mul(d, d)  t = Transpose<perm = [1, 0, 2]>(s)
        c = Cast<to = 1>(t)  y = MatMul(c, column)""",
    "a fourth power": NORM.replace("two", "four"),
    "the mean minus the value": NORM.replace("Sub(x, m)", "Sub(m, x)"),
    "the inverse of a norm": NORM.replace("Div(d, s)", "Div(s, d)"),
    "a mean that drops its axis": NORM.replace("[-1]>(x)", "[-1], keepdims = 0>(x)"),
    "a variance that drops its axis": NORM.replace("[-1]>(p)", "[-1], keepdims = 0>(p)"),
    "an epsilon that adds an axis": NORM.replace("small", "ones"),
    "a norm of a sum over two axes": "n = Sin(x)  a = Add(x, n)  y = LayerNormalization<axis = 1>(a, row, row)",
    "a reciprocal that adds an axis": "n = Sin(x)  d = Div(ones, x)  y = Mul(d, n)",
    "a scale for each row": INTEGERS.replace("small", "column"),
    "a bias that adds an axis": INTEGERS.replace("row", "tall"),
    "a result that is also quantized": """y = Sin(x)  t = Transpose(y)  q = QuantizeLinear(t, two)  also = DequantizeLinear(q, two)""",
    "float weights after a pool of integers": """q = QuantizeLinear(x, small)  d = DequantizeLinear(q, small)  p = MaxPool<kernel_shape = [2]>(d)
        y = Conv(p, kernel)  r = QuantizeLinear(y, two)  also = DequantizeLinear(r, two)""",
    "the shape of a pool that rounds up": """p = MaxPool<kernel_shape = [2], strides = [2], pads = [0, 1], ceil_mode = 1>(x)
        s = Shape(p)  c = Cast<to = 1>(s)  m = ReduceSum(c)  y = Mul(p, m)""",
    "expanding to an empty shape": "r = ReduceSum(x, first)  e = Expand(r, none)  y = Abs(e)",
    "expanding to a computed size of 0": """r = ReduceSum(x, first)  n = Abs(none)  e = Expand(r, n)
        y = Abs(e)""",
    "a norm of converted values": "h = Cast<to = 10>(x)  c = Cast<to = 1>(h) "
    + NORM.replace("(x", "(c"),
    "an RMS norm of converted values": """d = Cast<to = 11>(x)  a = Abs(d)  c = Cast<to = 1>(a) """
    + RMS_NORM.replace("(x", "(c"),
    "a norm with a scale for each row": NORM.replace("Mul(n, row)", "Mul(n, column)"),
    "a norm with a computed epsilon": "epsilon = ReduceMax<keepdims = 0>(x) "
    + NORM.replace("small", "epsilon"),
    "a GELU of two inputs": "n = Sin(x) " + GELU.replace("Mul(x, a)", "Mul(n, a)"),
    "a strided Slice without axes": "a = Abs(x)  s = Slice(a, first, end, , step)  y = Neg(s)",
    "a Gather of a descending Range": """m = ReduceMax<keepdims = 0>(x)  z = Sub(m, m)  i = Cast<to = 7>(z)
        start = Add(i, three)  r = Range(start, minus_one, minus_one)  y = Gather(x, r)""",
    "a Pad of weights": "s = Slice(x, first, step, step)  p = Pad(s, edges)  y = Conv(x, p)",
    "a Pad of zeros before a MaxPool": "p = Pad(x, edges)  y = MaxPool<kernel_shape = [2]>(p)",
    "Relu and Clip in float64": "d = Cast<to = 11>(x)  r = Relu(d)  y = Clip(r, , wide_one)",
    "equal Splits into 2 and 4": """a, b = Split<num_outputs = 2>(x)  c, d, e, f = Split<num_outputs = 4>(x)
        y = Concat<axis = 0>(b, d)""",
    "a cast to bool after truncation": "i = Cast<to = 6>(x)  b = Cast<to = 9>(i)  y = Cast<to = 1>(b)",
    "padding one axis": BETWEEN.format("Pad(a, pads, , first)"),
    "resizing two axes": """u = Unsqueeze(x, first)  a = Transpose<perm = [0, 3, 1, 2]>(u)
        b = Resize<axes = [2, 3], mode = "linear">(a, , scales)  y = Transpose<perm = [0, 2, 3, 1]>(b)""",
}


def build_model(nodes):
    opset, outputs = 17 if "ReduceMean" in nodes else 19, "y, also" if "also" in nodes else "y"
    return parse_model(f"g (float[4, 4, 4] x) => ({outputs}) {{ {nodes} }}", opset, **WEIGHTS)


def get_operator_types(compiled, inputs=X):
    return [node.type for node in compiled.profile(inputs, runs=1).nodes]


@pytest.mark.parametrize("case", CASES)
def test_near_miss_of_a_pattern_matches_reference(case):
    proto = build_model(CASES[case])
    (expected,) = ReferenceEvaluator(proto).run(["y"], {"x": X})
    compiled = hal.compile(proto, backends="cpu")
    np.testing.assert_allclose(compiled.run(X)["y"], expected, rtol=1e-4, atol=1e-5, strict=True)
    assert not compiled.plan.notes, "the preconditions should have prevented the retry"


@pytest.mark.parametrize(
    ("nodes", "fused_type"),
    [
        (NORM, "LayerNormalization"),
        (RMS_NORM, "SimplifiedLayerNormalization"),
        (GELU, "Gelu"),
        (INTEGERS, "DynamicQuantizeMatMul"),
        ("t = Transpose<perm = [0, 2, 1]>(x)  m = MatMul(x, t)  y = Div(m, two)", "FusedMatMul"),
    ],
)
def test_exact_pattern_is_fused(nodes, fused_type):
    assert get_operator_types(hal.compile(build_model(nodes), backends="cpu")) == [fused_type]


def test_norm_is_fused_after_a_reshape_to_unknown_sizes():
    nodes = "r = Reshape(x, sizes)  b = Add(r, row) " + NORM.replace("(x", "(b")
    proto = parse_model(f"g (float[4, 4, 4] x, int64[N] sizes) => (y) {{ {nodes} }}", 17, **WEIGHTS)
    inputs = {"x": X, "sizes": np.int64([16, 4])}
    assert "LayerNormalization" in get_operator_types(hal.compile(proto, backends="cpu"), inputs)


def test_norm_may_broadcast_a_dynamic_axis_of_size_1():
    proto = parse_model(f"g (float[N, D] x) => (y) {{ {NORM} }}", 17, **WEIGHTS)
    y = hal.compile(proto, backends="cpu").run(np.float32([[1], [3]]))["y"]
    np.testing.assert_array_equal(y, [WEIGHTS["row"]] * 2)


def test_reshape_to_computed_sizes_accepts_an_empty_batch():
    proto = parse_model(
        """g (float[N, H, W] x) => (y) <int64 zero = {0}, int64 one = {1}, int64 two = {2}, int64[1] axes = {0}> {
        s = Shape(x)  n = Gather(s, zero)  h = Gather(s, one)  w = Gather(s, two)  area = Mul(h, w)
        a = Unsqueeze(n, axes)  b = Unsqueeze(area, axes)  sizes = Concat<axis = 0>(a, b)
        y = Reshape(x, sizes) }""",
        17,
    )
    y = hal.compile(proto, backends="cpu").run(np.zeros((0, 2, 3), np.float32))["y"]
    assert y.shape == (0, 6)


@pytest.mark.parametrize(
    "nodes",
    [
        "data = DequantizeLinear(x, scale)  s = Shape(data)  t = Shape(data)",
        "data = Cast<to = 1>(x)  s = Shape(x)  t = Shape(x)",
    ],
)
def test_reshape_to_the_sizes_of_another_value_accepts_an_empty_batch(nodes):
    proto = parse_model(
        f"""g (int32[N, ?, ?, ?] x) => (y)
        <float scale = {{2}}, int64 zero = {{0}}, int64 one = {{1}}, int64[1] axes = {{0}}, int64[1] last = {{4}}> {{
        {nodes}  n = Gather(s, zero)  h = Gather(t, one)  a = Unsqueeze(n, axes)  b = Unsqueeze(h, axes)
        sizes = Concat<axis = 0>(a, b, last)  y = Reshape(data, sizes) }}""",
        13,
    )
    y = hal.compile(proto, backends="cpu").run(np.zeros((0, 8, 2, 2), np.int32))["y"]
    assert y.shape == (0, 8, 4)


def test_chained_label_encoders_apply_both_defaults():
    proto = parse_model(
        """g (int64[3] x) => (y) {
        a = ai.onnx.ml.LabelEncoder<keys_int64s = [1, 2], values_int64s = [4, 5], default_tensor = int64[1] {6}>(x)
        y = ai.onnx.ml.LabelEncoder<keys_int64s = [4, 6], values_int64s = [7, 8], default_tensor = int64[1] {9}>(a) }""",
        domains=', "ai.onnx.ml": 4',
    )
    assert hal.compile(proto, backends="cpu").run(np.int64([1, 2, 3]))["y"].tolist() == [7, 9, 8]


def test_optimize_false_keeps_the_original_operators():
    compiled = hal.compile(build_model(NORM), backends="cpu", hints={"cpu": {"optimize": False}})
    assert "ReduceMean" in get_operator_types(compiled)


def fail_optimized_sessions(monkeypatch, message):
    open_session = compiler.open_session

    def open_unoptimized_session(model_bytes, session_options, providers):
        if session_options.graph_optimization_level != ort.GraphOptimizationLevel.ORT_DISABLE_ALL:
            raise RuntimeError(message)
        return open_session(model_bytes, session_options, providers)

    monkeypatch.setattr(compiler, "open_session", open_unoptimized_session)


def test_failed_compile_is_retried_unoptimized_before_any_fallback(monkeypatch):
    fail_optimized_sessions(monkeypatch, "invalid fused node")
    proto = build_model(NORM)
    compiled = hal.compile(proto, backends=["cpu", "reference"], cache=False)
    assert list(compiled.plan.backends) == ["cpu"]
    (note,) = compiled.plan.notes
    assert "without ONNX Runtime's optimizers" in note and "invalid fused node" in note
    (expected,) = ReferenceEvaluator(proto).run(["y"], {"x": X})
    np.testing.assert_allclose(compiled.run(X)["y"], expected, rtol=1e-4, atol=1e-5)


def test_allocation_failure_is_not_retried(monkeypatch):
    fail_optimized_sessions(monkeypatch, "std::bad_alloc")
    with pytest.raises(hal.HalError, match="bad_alloc"):
        hal.compile(build_model(NORM), backends="cpu", cache=False)


def test_probe_finds_only_known_optimizers_in_a_listed_release():
    transformers = discovery.probe_transformers(discovery.KNOWN_RULES)
    assert {"ConstantFolding", "QDQSelectorActionTransformer"} <= transformers
    assert ALLOWED_OPTIMIZERS <= discovery.KNOWN_RULES | discovery.KNOWN_TRANSFORMERS
    if ort.__version__ in discovery.PROBED_VERSIONS:
        assert transformers <= discovery.KNOWN_TRANSFORMERS


@pytest.fixture
def unlisted_release(monkeypatch):
    monkeypatch.setattr(discovery, "PROBED_VERSIONS", ())
    discovery.discover_optimizers.cache_clear()
    yield
    discovery.discover_optimizers.cache_clear()


@pytest.mark.usefixtures("unlisted_release")
@pytest.mark.parametrize("case", ["a strided Slice without axes", "a Gather of a descending Range"])
def test_unknown_rule_or_transformer_is_disabled(monkeypatch, case):
    monkeypatch.setattr(discovery, "KNOWN_RULES", discovery.KNOWN_RULES - {"EliminateSlice"})
    monkeypatch.setattr(discovery, "KNOWN_TRANSFORMERS", frozenset())
    proto = build_model(CASES[case])
    (expected,) = ReferenceEvaluator(proto).run(["y"], {"x": X})
    compiled = hal.compile(proto, backends="cpu", cache=False)
    np.testing.assert_array_equal(compiled.run(X)["y"], expected, strict=True)
    assert not compiled.plan.notes


@pytest.mark.usefixtures("unlisted_release")
def test_failed_probe_disables_all_optimizers(monkeypatch):
    monkeypatch.setattr(discovery, "_PROBE_PROGRAM", "raise SystemExit(3)")
    compiled = hal.compile(build_model(NORM), backends="cpu", cache=False)
    assert "cannot list the optimizers" in compiled.plan.notes[0]
    assert "ReduceMean" in get_operator_types(compiled)
