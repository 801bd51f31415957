"""Symbolic shape inference, checked against the shapes and values of real runs."""

import itertools
import random

import numpy as np
import onnxruntime
import pytest

from hal.conformance.cases import iter_cases
from hal.conformance.cases.dynamic import erase_dimensions
from hal.graph.size_annotations import get_size_values, get_sizes
from tests.fakes import parse_model
from tests.graph.symbolic.differential import InferredModel
from tests.networks import build_unet
from tests.random_graphs.generator import generate_graph

INT64_MAX = np.iinfo(np.int64).max
CONSTANTS = {
    "zero": [0],
    "one": [1],
    "two": [2],
    "three": [3],
    "six": [6],
    "minus_one": [-1],
    "scalar_zero": 0,
    "scalar_one": 1,
    "scalar_two": 2,
    "half": np.float32([0.5]),
    "float_three": np.float32([3]),
    "inexact": np.float32([0.3]),
}
PROLOGUE = "shape = Shape(x)  rows = Gather(shape, zero)  columns = Gather(shape, one)"


def infer_model(body, inputs="float[a, b] x", output="float", **constants):
    text = f"g ({inputs}) => ({output}[] y) {{ {PROLOGUE} {body} }}"
    return InferredModel(parse_model(text, **CONSTANTS | constants))


def format_sizes(inferred, name="y"):
    return ", ".join(map(str, get_sizes(inferred.values[name])))


def count_accepted_runs(inferred, rank=2, sizes=range(7)):
    """Check each shape of `x`. A run that the model itself rejects must violate a guard."""
    accepted_count = 0
    for shape in itertools.product(sizes, repeat=rank):
        feed = {"x": np.ones(shape, np.float32)}
        if inferred.satisfies_guards(feed):
            accepted_count += inferred.check_run(feed)
    return accepted_count


@pytest.mark.parametrize(
    ("body", "expected", "accepted_count"),
    [
        ("y = Concat<axis=1>(x, x)", "a, 2*b", 49),
        ("y = Flatten<axis=0>(x)", "1, a*b", 49),
        ("t = Concat<axis=0>(zero, minus_one, two)  y = Reshape(x, t)", "a, (b//2), 2", 24),
        ("t = Concat<axis=0>(columns, rows)  y = Reshape(x, t)", "b, a", 36),
        ("t = Concat<axis=0>(columns, rows)  y = Reshape<allowzero=1>(x, t)", "b, a", 49),
        ("t = Transpose(x)  y = Add(x, t)", "a, a", 7),
        ("t = Transpose(x)  y = MatMul(x, t)", "a, a", 49),
        ("y = Slice(x, zero, six, one)", "a, min(6, b)", 49),
        ("y = Slice(x, zero, rows, one)", "a, a", 28),
        ("y = Squeeze(x)", "a, b", 25),
        ("y, z = Split<axis=1, num_outputs=2>(x)", "a, ((b + 1)//2)", 49),
        ("t = Concat<axis=0>(zero, rows, zero, one)  y = Pad(x, t)", "a, a + b + 1", 49),
        ("y = Tile(x, shape)", "a*a, b*b", 49),
        ("t = Sub(rows, columns)  y = ConstantOfShape(t)", "a - b", 28),
        (
            "t = Size(x)  u = Range(scalar_zero, t, scalar_two)  y = Cast<to=1>(u)",
            "((a*b + 1)//2)",
            49,
        ),
        (
            "t = Concat<axis=0>(rows, minus_one, minus_one)  is_kept = Equal(t, minus_one)"
            "u = Where(is_kept, one, t)  y = Expand(x, u)",
            "a, a, b",
            49,
        ),
        (
            "t = Cast<to=1>(shape)  u = Mul(t, half)  v = Floor(u)  w = Cast<to=7>(v)"
            "y = ConstantOfShape(w)",
            "(a//2), (b//2)",
            49,
        ),
        (
            "t = Cast<to=1>(rows)  u = Div(t, float_three)  v = Ceil(u)  w = Cast<to=7>(v)"
            "y = ConstantOfShape(w)",
            "((a + 2)//3)",
            49,
        ),
        ("t = Concat<axis=0>(float_three, half)  y = Resize(x, , t)", "3*a, (b//2)", 36),
    ],
)
def test_sizes_and_guards(body, expected, accepted_count):
    inferred = infer_model(body)
    assert format_sizes(inferred) == expected
    assert count_accepted_runs(inferred) == accepted_count
    assert "Shape" not in [node.op_type for node in inferred.model.graph]


def test_slice_bounds():
    rng = random.Random(0)
    bounds = [-INT64_MAX, -9, -5, -2, -1, 0, 1, 3, 5, 9, INT64_MAX]
    accepted_count = 0
    for _ in range(60):
        start, end, step = rng.choice(bounds), rng.choice(bounds), rng.choice([-2, -1, 1, 1, 3])
        body = "y = Slice(x, start, end, zero, step)"
        inferred = infer_model(body, "float[a] x", start=[start], end=[end], step=[step])
        if not inferred.unresolved_types:
            accepted_count += count_accepted_runs(inferred, 1, range(13))
    assert accepted_count > 300  # Of 780: most of the others are inverted ranges.


@pytest.mark.parametrize(
    "op_type", ["Add", "Sub", "Mul", "Div", "Mod", "Min", "Max", "Equal", "Less", "GreaterOrEqual"]
)
def test_integer_arithmetic_is_folded(op_type):
    body = f"t = Sub(rows, three)  u = {op_type}(t, columns)  y = Cast<to=7>(u)"
    inferred = infer_model(body, output="int64")
    assert len(inferred.model.graph) == 0
    assert get_size_values(inferred.values["y"]).shape == (1,)
    assert count_accepted_runs(inferred) >= 24


@pytest.mark.parametrize(
    "body",
    [
        "t = Cast<to=1>(rows)  u = Mul(t, inexact)",
        "t = Cast<to=1>(rows)  v = Div(t, float_three)  u = Mul(v, float_three)",
        "t = Cast<to=10>(rows)  u = Cast<to=1>(t)",
    ],
)
def test_rounded_arithmetic_is_unresolved(body):
    inferred = infer_model(f"{body}  w = Cast<to=7>(u)  y = ConstantOfShape(w)")
    assert inferred.unresolved_types == ["ConstantOfShape"]


def test_onnx_does_not_resolve_unrelated_inputs():
    body = "t = Unsqueeze(x, zero)  y = ReverseSequence(t, lengths)"
    inferred = infer_model(body, "float[a, b] x, int64[c] lengths")
    assert inferred.unresolved_types == ["ReverseSequence"]


def test_an_equality_eliminates_a_symbol():
    body = "t = Concat<axis=1>(past, x)  y = Mul(t, mask)"
    inferred = infer_model(body, "float[a, b] x, float[a, p] past, float[a, total] mask")
    assert format_sizes(inferred, "mask") == format_sizes(inferred) == "a, b + p"
    feed = {"x": np.ones((2, 3)), "past": np.ones((2, 0)), "mask": np.ones((2, 3))}
    assert inferred.check_run(feed)
    assert not inferred.check_run(feed | {"mask": np.ones((2, 1))})


@pytest.mark.parametrize("names", [("?", "?"), ("a + b", "a_b"), ("min", "lambda"), ("1", "é")])
def test_dimension_names_are_labels(names):
    proto = parse_model("g (float[a, b] x) => (float[] y) { y = Flatten<axis=0>(x) }")
    for dim, name in zip(proto.graph.input[0].type.tensor_type.shape.dim, names, strict=True):
        dim.dim_param = name
    assert count_accepted_runs(InferredModel(proto)) == 49


def test_a_data_dependent_size_starts_a_symbol():
    inferred = infer_model("t = NonZero(x)  u = Cast<to=1>(t)  y = Concat<axis=1>(u, u)")
    assert format_sizes(inferred) == "2, 2*t_1"
    assert [node.op_type for node in inferred.shapes.data_dependent_nodes] == ["NonZero"]
    assert inferred.check_run({"x": np.eye(3, dtype=np.float32)})


def test_unet_guards_the_sizes_of_its_skip_connections():
    inferred = InferredModel(erase_dimensions(build_unet(width=2)))
    assert not inferred.unresolved_types
    name = inferred.model.graph.inputs[0].name
    assert inferred.check_run({name: np.ones((1, 3, 16, 24), np.float32)})
    assert not inferred.satisfies_guards({name: np.ones((1, 3, 16, 20), np.float32)})


@pytest.mark.parametrize("group", ["op", "quantized", "graph"])
def test_kit_cases(group):
    cases = list(iter_cases(group, 0))
    resolved_count = 0
    for case in random.Random(0).sample(cases, 20):
        data = case.build()
        inferred = InferredModel(erase_dimensions(data.model))
        resolved_count += inferred.check_run(data.feeds[0]) and not inferred.unresolved_types
    assert resolved_count >= 18


def test_contrib_operators():
    def run_with_onnxruntime(proto, feed):
        return onnxruntime.InferenceSession(proto.SerializeToString()).run(None, feed)

    resolved_count = 0
    for case in random.Random(0).sample(list(iter_cases("contrib", 0)), 15):
        data = case.build()
        inferred = InferredModel(erase_dimensions(data.model), run_with_onnxruntime)
        resolved_count += inferred.check_run(data.feeds[0]) and not inferred.unresolved_types
    assert resolved_count >= 12


def test_random_graphs():
    graphs = map(generate_graph, range(20))
    results = [InferredModel(erase_dimensions(g.build_model())).check_run(g.feeds) for g in graphs]
    assert sum(results) >= 18
