"""Each test compares the rewritten graph with the original, both evaluated by ONNX's reference."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnx.reference import ReferenceEvaluator

from hal.graph.normalization import normalize_model
from hal.graph.passes.recognition.recognizer import recognize_operators
from hal.graph.view import Graph
from tests.fakes import parse_model

RECOGNIZED_TYPES = {"Attention", "LayerNormalization", "RMSNormalization", "RotaryEmbedding"}
LOWEST = np.finfo(np.float32).min
RNG = np.random.default_rng(0)
CONSTANTS = {
    **{
        name: np.float32(value)
        for name, value in {
            "zero": 0, "one": 1, "two": 2, "three": 3, "epsilon": 0.01, "minus_half": -0.5,
            "lowest": LOWEST, "minus_infinity": -np.inf,
        }.items()
    },
    **{f"i{n}".replace("-", "m"): np.array([n]) for n in range(-2, 9)},
    "last_two": np.array([1, 2]),
    "weight": RNG.standard_normal(4, np.float32),
    "bias": RNG.standard_normal(4, np.float32),
    "row_weight": RNG.standard_normal((4, 1), np.float32),
    "future": np.triu(np.full((5, 5), LOWEST), 1),
    "past": np.tril(np.full((5, 5), LOWEST), -1),
    "repeated": np.array([2, 2, 3, 5, 8]),
    "tiled": np.array([2, 3, 2, 5, 8]),
    "heads": np.array([2, 6, 5, 8]),
    "scores": np.array([2, 6, 5, 5]),
    "grouped_heads": np.array([2, 2, 15, 8]),
    "grouped_scores": np.array([2, 2, 15, 5]),
    "merged": np.array([12, 5, 8]),
    "unmerged": np.array([2, 6, 8, 5]),
}  # fmt: skip


def create_graph(signature, body, replacements=()):
    for old, new in dict(replacements).items():
        assert old in signature + body
        signature, body = signature.replace(old, new), body.replace(old, new)
    model = ir.from_proto(parse_model(f"model {signature} {{ {body} }}", 23, **CONSTANTS))
    normalize_model(model, "model")
    return Graph(model)


def check_recognition(signature, body, replacements=(), accept=lambda op: True, **given_inputs):
    """Check that the outputs are unchanged, and return the recognized operators."""
    graph, rng = create_graph(signature, body, replacements), np.random.default_rng(1)
    inputs = {
        x.name: rng.random(x.shape) < 0.7
        if x.dtype == bool
        else rng.standard_normal(x.shape).astype(x.dtype)
        for x in graph.inputs
    } | given_inputs
    output_names = [x.name for x in graph.outputs]
    with np.errstate(all="ignore"):
        expected = ReferenceEvaluator(ir.to_proto(graph.ir)).run(output_names, inputs)
        graph = recognize_operators(graph, accept)
        proto = ir.to_proto(graph.ir)
        actual = ReferenceEvaluator(proto).run(output_names, inputs)
    onnx.checker.check_model(proto, full_check=True)
    for actual_output, expected_output in zip(actual, expected, strict=True):
        np.testing.assert_allclose(actual_output, expected_output, 1e-5, 1e-5, strict=True)
    return [op for op in graph.ops if op.type in RECOGNIZED_TYPES]


def get_types(ops):
    return [op.type for op in ops]


NORMALIZATION = (
    "(float[2, 4, 4] x) => (float[2, 4, 4] y)",
    """[mean] m = ReduceMean(x, im1)  [center] d = Sub(x, m)  [square] p = Pow(d, two)
    [variance] v = ReduceMean(p, im1)  [pad] e = Add(v, epsilon)  [root] r = Sqrt(e)
    [divide] n = Div(d, r)  [scale] s = Mul(n, weight)  [shift] y = Add(s, bias)""",
)


@pytest.mark.parametrize(
    "replacements",
    [
        {},
        {"Pow(d, two)": "Mul(d, d)", "Add(v, epsilon)": "Add(epsilon, v)"},
        {"n = Div(d, r)": "i = Reciprocal(r)  n = Mul(i, d)"},
        {"n = Div(d, r)": "i = Div(one, r)  c = Cast<to=1>(i)  n = Mul(d, c)"},
        {"Sqrt(e)": "Pow(e, minus_half)", "Div(d, r)": "Mul(d, r)"},
        {"im1": "last_two"},
        {"weight": "row_weight"},
        {"y)": "y, float[2, 4, 4] n)"},
    ],
)
def test_layer_normalization_is_recognized(replacements):
    assert get_types(check_recognition(*NORMALIZATION, replacements)) == ["LayerNormalization"]


@pytest.mark.parametrize(
    "replacements",
    [
        {"Sub(x, m)": "Identity(x)"},
        {"Sub(x, m)": "Sub(m, x)"},
        {"ReduceMean(x, im1)": "ReduceMean(x, i1)"},
        {"y)": "y, float[2, 4, 4] d)"},
    ],
)
def test_without_exact_centering_only_rms_normalization_is_recognized(replacements):
    assert get_types(check_recognition(*NORMALIZATION, replacements)) == ["RMSNormalization"]


@pytest.mark.parametrize(
    "replacements",
    [
        {"im1": "i1"},
        {"two": "three"},
        {"epsilon": "weight"},
        {"Div(d, r)": "Div(x, r)"},
        {"Pow(d, two)": "Mul(d, x)"},
        {"n = Div(d, r)": "i = Div(two, r)  n = Mul(d, i)"},
        {"ReduceMean(p": "ReduceMean<keepdims=0>(p", "[2, 4, 4]": "[4, 4, 4]"},
        {"r = Sqrt(e)": "h = Cast<to=10>(e)  f = Cast<to=1>(h)  r = Sqrt(f)"},
        {"y)": "y, float[2, 4, 1] r)"},
    ],
)
def test_near_misses_of_normalization_are_unchanged(replacements):
    assert not check_recognition(*NORMALIZATION, replacements)


def test_a_replacement_reports_the_nodes_of_the_user():
    (op,) = check_recognition(*NORMALIZATION)
    assert op.user_names == [
        "mean",
        "center",
        "square",
        "variance",
        "pad",
        "root",
        "divide",
        "scale",
        "shift",
    ]


def test_a_declined_replacement_is_not_applied():
    assert not check_recognition(*NORMALIZATION, accept=lambda op: False)


ROTARY = (
    "(float[2, 3, 5, 8] x, float[1, 5, 4] a, float[1, 5, 4] b) => (float[2, 3, 5, 8] y)",
    """angles = Concat<axis=-1>(a, a)  c = Cos(angles)  s = Sin(angles)  cs = Mul(c, two)
    cu = Unsqueeze(cs, i1)  su = Unsqueeze(s, i1)
    first = Slice(x, i0, i4, i3) second = Slice(x, i4, i8, i3)  n = Neg(second)
    r = Concat<axis=3>(n, first)  p = Mul(x, cu)  q = Mul(r, su)  y = Add(p, q)""",
)


@pytest.mark.parametrize(
    "replacements",
    [
        {},
        {"Add(p, q)": "Add(q, p)", "Mul(r, su)": "Mul(s, r)"},
        {"[1, 5, 4]": "[2, 1, 4]"},
        {
            "first = Slice(x, i0, i4, i3) second = Slice(x, i4, i8, i3)": (
                "first, second = Split<axis=-1, num_outputs=2>(x)"
            )
        },
    ],
)
def test_rotary_embedding_is_recognized(replacements):
    assert get_types(check_recognition(*ROTARY, replacements)) == ["RotaryEmbedding"]


@pytest.mark.parametrize(
    "replacements",
    [
        {"(a, a)": "(a, b)"},
        {"(n, first)": "(first, n)"},
        {"Neg(second)": "Neg(first)"},
        {"Slice(x, i0, i4, i3)": "Slice(x, i1, i5, i3)"},
        {"Slice(x, i0, i4, i3)": "Slice(x, i0, i8, i3, i2)"},
        {"[1, 5, 4]": "[3, 5, 4]", "s, i1)": "s, i0)"},
        {"y)": "y, float[2, 3, 5, 8] r)"},
    ],
)
def test_near_misses_of_rotary_embedding_are_unchanged(replacements):
    assert not check_recognition(*ROTARY, replacements)


ATTENTION = (
    """(float[2, 6, 5, 8] q, float[2, 6, 5, 8] k, float[2, 6, 5, 8] v, float[2, 1, 1, 5] mask,
    bool[2, 1, 5, 5] keep) => (float[2, 6, 5, 8] y)""",
    """t = Transpose<perm=[0, 1, 3, 2]>(k)  p = MatMul(q, t)  s = Div(p, three)  m = Add(s, mask)
    w = Softmax(m)  y = MatMul(w, v)""",
)
NAN_GUARD = {"y = MatMul(w, v)": "nan = IsNaN(w)  g = Where(nan, zero, w)  y = MatMul(g, v)"}
GROUPED_INPUTS = {"[2, 6, 5, 8] k, float[2, 6, 5, 8] v": "[2, 2, 5, 8] k, float[2, 2, 5, 8] v"}


@pytest.mark.parametrize(
    "replacements",
    [
        {},
        NAN_GUARD,
        {"Add(s, mask)": "Identity(s)"},
        {"Add(s, mask)": "Add(mask, s)", "Div(p, three)": "Mul(epsilon, p)"},
        {"p = MatMul(q, t)": "a = Mul(q, two)  b = Mul(t, epsilon)  p = MatMul(a, b)"},
        {"p = MatMul(q, t)": "a = Mul(q, minus_half)  p = MatMul(a, t)"},
        {"[2, 1, 1, 5] mask": "[6, 5, 1] mask"},
        {"Add(s, mask)": "Where(keep, s, lowest)"},
        {"Add(s, mask)": "Where(keep, minus_infinity, s)"},
        {"[2, 6,": "[6,", "[2, 1, 1, 5]": "[6, 1, 5]", "[0, 1, 3, 2]": "[0, 2, 1]"},
        {
            **GROUPED_INPUTS,
            "p = MatMul(q, t)": "g = Reshape(q, grouped_heads)  p = MatMul(g, t)",
            "m = Add(s, mask)": "u = Reshape(s, scores)  m = Add(u, mask)",
            "y = MatMul(w, v)": "h = Reshape(w, grouped_scores) c = MatMul(h, v) y = Reshape(c, heads)",
        },
    ],
)
def test_attention_is_recognized(replacements):
    assert get_types(check_recognition(*ATTENTION, replacements)) == ["Attention"]


@pytest.mark.parametrize(
    "replacements",
    [
        {"Softmax(m)": "Softmax<axis=2>(m)"},
        {"MatMul(w, v)": "MatMul(v, w)", "5, 8]": "5, 5]"},
        {"Add(s, mask)": "Mul(s, mask)"},
        {"Add(s, mask)": "Where(keep, s, minus_half)"},
        {"Div(p, three)": "Div(p, minus_half)"},
        {"Div(p, three)": "Div(three, p)"},
        {"[2, 6, 5, 8] k": "[1, 6, 5, 8] k"},
        {"[2, 6, 5, 8] q, float[2, 6, 5, 8] k": "[1, 6, 5, 8] q, float[1, 6, 5, 8] k"},
        {"w = Softmax(m)": "f = Softmax(m)  h = Cast<to=10>(f)  w = Cast<to=1>(h)"},
        {"y)": "y, float[2, 6, 5, 5] w)"},
        {**NAN_GUARD, "nan, zero": "nan, one"},
    ],
)
def test_near_misses_of_attention_are_unchanged(replacements):
    assert not check_recognition(*ATTENTION, replacements)


@pytest.mark.parametrize("replacements", [{}, NAN_GUARD])
@pytest.mark.parametrize("fill", [LOWEST, -np.inf])
def test_fully_masked_rows_keep_their_result(replacements, fill):
    mask = np.array([[fill] * 5, [0, fill, 0, 0, fill]], np.float32).reshape(2, 1, 1, 5)
    assert check_recognition(*ATTENTION, replacements, mask=mask)


@pytest.mark.parametrize(("mask", "is_causal"), [("future", 1), ("past", 0)])
def test_a_constant_triangular_mask_is_causal(mask, is_causal):
    (op,) = check_recognition(*ATTENTION, {"(s, mask)": f"(s, {mask})"})
    assert (op.attrs["is_causal"], len(op.inputs)) == (is_causal, 4 - is_causal)


@pytest.mark.parametrize(
    "transpose",
    [
        "t = Transpose<perm=[0, 1, 3, 2]>(kr)",
        "a = Reshape(kr, merged)  b = Transpose<perm=[0, 2, 1]>(a)  t = Reshape(b, unmerged)",
    ],
)
@pytest.mark.parametrize(("axis", "shape", "head_count"), [(2, "repeated", 2), (1, "tiled", 6)])
def test_only_consecutively_repeated_heads_are_grouped(transpose, axis, shape, head_count):
    repeats = "".join(
        f"{x}u = Unsqueeze({x}, i{axis}) {x}e = Expand({x}u, {shape}) {x}r = Reshape({x}e, heads) "
        for x in "kv"
    )
    replacements = {"t = Transpose<perm=[0, 1, 3, 2]>(k)": repeats + transpose, "w, v)": "w, vr)"}
    (op,) = check_recognition(*ATTENTION, GROUPED_INPUTS | replacements)
    assert [x.shape[1] for x in op.inputs[:3]] == [6, head_count, head_count]
