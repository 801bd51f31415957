"""Checks every claim of the row analysis on random graphs against ONNX Runtime's results."""

import random
import re
from collections import Counter

import numpy as np
import onnxruntime
import pytest

import hal
from hal.runtime.scheduling.rows.analysis import NodeRefusedError, infer_output_values
from tests.fakes import parse_model

SHAPES = {"x": ("N", 2, 2), "u": ("N", "S", 2), "w": ("N", None)}
SIGNATURE = "f (float[N, 2, 2] x, float[N, S, 2] u, float[N, ?] w)"
STEP_COUNT = 40
TEMPLATES = """
y = Add({a}, {b})
y = Max({a}, {weights})
y = MatMul({a}, {b})
y = MatMul({a}, {weights})
y = MatMul({weights}, {a})
y = Gemm<transA={flag}, transB={flag2}>({a}, {b})
y = Einsum<equation="{equation}">({a}, {b})
y = Transpose<perm={permutation}>({a})
y = Flatten<axis={axis}>({a})
y = Reshape({a}, {shape})
y = Reshape({a}, {shape})
y = Reshape({a}, {shape})
y = Expand({a}, {shape})
y = Expand({weights}, {shape})
y = Reshape({weights}, {shape})
y = Tile({a}, {sizes})
y = Tile({weights}, {shape})
y = Unsqueeze({a}, {axes})
y = Squeeze({a}, {axes})
y = Squeeze({a})
y = Concat<axis={axis}>({a}, {b})
y, t = Split<axis={axis}, num_outputs=2>({a})
y = Slice({a}, {start}, {size}, {axes})
y = Slice({a}, {start}, {end}, {axes}, {step})
y = Slice({weights}, {start}, {size}, {axes})
y = Pad({a}, {pads})
y = Resize({a}, "", "", {sizes})
y = ReduceMax<keepdims={flag}>({a}, {axes})
y = ReduceSum<noop_with_empty_axes={flag}>({a})
y = Softmax<axis={axis}>({a})
y = LpNormalization<axis={axis}>({a})
y = CumSum({a}, {scalar_axis})
y = Trilu({a})
y, t = TopK<axis={axis}>({a}, {size})
y = GlobalMaxPool({a})
y = MaxPool<kernel_shape=[2]>({a})
y = Conv({a}, {kernel})
y = Conv({kernel}, {a})
t, y = RNN<hidden_size=2>({a}, {kernel}, {kernel})
t = Cast<to=1>({size})  y = Mul({a}, t)
t = ArgMax<axis={axis2}, keepdims={flag}>({b})  y = Gather<axis={axis}>({a}, t)
t = ArgMax<axis={axis2}>({b})  y = GatherElements<axis={axis}>({a}, t)
t = ArgMax<axis={axis2}>({b})  y = GatherND<batch_dims={flag}>({a}, t)
t = ArgMax<axis={axis}>({b})  t2 = ReduceMax({b}, {axes})  y = ScatterElements<axis={axis}>({a}, t, t2)
t = Squeeze({size})  t2 = Range({zero}, t, {one})  y = Gather<axis={axis}>({a}, t2)
t = Squeeze({size})  t2 = Range({zero}, t, {one})  y = Cast<to=1>(t2)
t = Squeeze({size})  t2 = Range({zero}, t, {one})  t3 = Mul(t2, {size2})  t4 = ArgMax<axis=-1, keepdims=0>({b})  t5 = Add(t3, t4)  y = Gather<axis={axis}>({a}, t5)
t = Greater({size}, {one})  y = If(t) <then_branch = g () => (t2) {{ t2 = Softmax<axis={axis}>({a}) }}, else_branch = h () => (t3) {{ t3 = Neg({b}) }}>
t = Squeeze({size})  y = Loop(t, "", {a}) <body = g (int64 t2, bool t3, t4) => (bool t5, t6) {{ t5 = Identity(t3)  t6 = Add(t4, {b}) }}>
""".strip().splitlines()  # fmt: skip


class RandomStep:
    """Fills in a template's fields, and collects the nodes and constants that they need."""

    def __init__(self, rng, ranks, prefix):
        self.rng, self.ranks, self.prefix = rng, ranks, prefix
        self.nodes, self.constants = [], {}
        self.operand = rng.choice([*ranks, *list(ranks)[-2:] * 2])
        self.rank = ranks[self.operand]
        self.axis = rng.randrange(-self.rank, max(self.rank, 1))

    def add_constant(self, array):
        name = f"{self.prefix}c{len(self.constants)}"
        self.constants[name] = array
        return name

    def add_node(self, expression):
        name = f"{self.prefix}n{len(self.nodes)}"
        self.nodes.append(f"{name} = {expression}")
        return name

    def create_size(self, constants=(1, 2)):
        rng = self.rng
        source = rng.choice([self.operand, "x", "u"])
        if rng.random() < 0.3 or not self.ranks[source]:
            return self.add_constant([rng.choice(constants)])
        axis = rng.randrange(self.ranks[source])
        size = self.add_node(f"Shape<start={axis}, end={axis + 1}>({source})")
        if rng.random() < 0.25:
            operator = rng.choice(["Mul", "Mul", "Add", "Sub", "Div", "Max", "Min"])
            return self.add_node(f"{operator}({size}, {self.create_size()})")
        return size

    def create_shape(self, rank, constants):
        sizes = [self.create_size(constants) for _ in range(max(rank, 1))]
        if -1 in constants and self.rng.random() < 0.6:
            sizes[self.rng.randrange(len(sizes))] = self.add_constant([-1])
        return self.add_node(f"Concat<axis=0>({', '.join(sizes)})")

    def create_weights(self, shape):
        return self.add_constant(np.float32(np.arange(np.prod(shape)).reshape(shape) % 5 / 5))

    def __getitem__(self, field):
        rng, rank = self.rng, self.rank
        return {
            "a": lambda: self.operand,
            "b": lambda: rng.choice([self.operand, rng.choice(list(self.ranks))]),
            "axis": lambda: rng.choice([self.axis, rng.randrange(max(rank, 1))]),
            "axes": lambda: self.add_constant([self.axis]),
            "scalar_axis": lambda: self.add_constant(self.axis),
            "flag": lambda: rng.randrange(2),
            "zero": lambda: self.add_constant(0),
            "one": lambda: self.add_constant(1),
            "permutation": lambda: rng.sample(range(rank), rank) or [0],
            "equation": lambda: rng.choice(
                ["...i,...i", "ab,cb->ac", "abc,adc->abd", "abc,bac->abc", "a...,a...->..."]
            ),
            "weights": lambda: self.create_weights(rng.choices([1, 2, 4], k=rng.randint(1, 3))),
            "kernel": lambda: self.create_weights((1, 2, 2)),
            "size": self.create_size,
            "sizes": lambda: self.create_shape(rank, (1, 2)),
            "shape": lambda: self.create_shape(rng.randint(1, 4), (-1, 0, 1, 2, 4)),
            "start": lambda: self.add_constant([rng.choice([0, 0, 1, -1])]),
            "end": lambda: self.add_constant([rng.choice([1, 2, 2**62, -(2**62)])]),
            "step": lambda: self.add_constant([rng.choice([1, 2, -1])]),
            "pads": lambda: self.add_constant(rng.choices([0, 0, 0, 1, -1], k=2 * rank)),
        }[field.rstrip("2")]()


def run_graph(proto, feeds):
    """Return the output for each feed, or None where ONNX Runtime rejects the graph or the feed."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    try:
        session = onnxruntime.InferenceSession(proto.SerializeToString(), options)
        return [session.run(None, feed)[0] for feed in feeds]
    except Exception:
        return None


def assert_claim_holds(value, separate, batched, row_count):
    for output in (*separate, batched) if value.shape is not None else ():
        assert len(value.shape) == output.ndim
        assert all(s.constant in (None, n) for s, n in zip(value.shape, output.shape, strict=True))
    if (axis := value.batch_axis) is None:
        for output in separate:
            np.testing.assert_array_equal(output, batched)
        return
    outer, length = value.shape[axis].outer, separate[0].shape[axis]
    # The value of a symbolic `outer` is not known here, so any divisor may match.
    candidates = [1] if outer is None else [outer.constant] if outer.constant else range(1, length)

    def concatenate(outer_size):
        parts = [np.split(output, outer_size, axis) for output in separate]
        return np.concatenate([part[i] for i in range(outer_size) for part in parts], axis)

    expected = [
        concatenate(n)
        for n in {*candidates, *[length // row_count] * bool(outer)}
        if length % n == 0
    ]
    assert any(
        array.shape == batched.shape and np.allclose(array, batched, 1e-4, 1e-5, equal_nan=True)
        for array in expected
    )


def check_random_graph(seed):
    """Grow a graph from the steps that the analysis admits. Return the counts of outcomes."""
    rng, arrays = random.Random(seed), np.random.default_rng(seed)
    row_count, request_count, length = rng.choice([1, 2]), rng.choice([2, 3]), rng.choice([1, 2, 4])
    shapes = {"x": (2, 2), "u": (length, 2), "w": (rng.choice([2, length]),)}
    requests = [
        {name: arrays.standard_normal((row_count, *s), np.float32) for name, s in shapes.items()}
        for _ in range(request_count)
    ]
    batch = {name: np.concatenate([request[name] for request in requests]) for name in shapes}
    ranks = {name: len(shape) for name, shape in SHAPES.items()}
    text, constants, outcomes = "", {}, Counter()
    for index in range(STEP_COUNT):
        name = f"v{index}"
        step = RandomStep(rng, ranks, name)
        template = rng.choice(TEMPLATES)
        nodes = re.sub(r"\b(y|t\d?)\b", rf"{name}\1", template).format_map(step)
        new_text = "\n".join([text, *step.nodes, nodes])
        new_constants = constants | step.constants
        proto = parse_model(f"{SIGNATURE} => ({name}y) {{ {new_text} }}", **new_constants)
        separate = run_graph(proto, requests)
        if separate is None or not 0 < separate[0].size < 2000:
            continue
        try:
            (value,) = infer_output_values(hal.load(proto).read_graph(), SHAPES)
        except NodeRefusedError:
            outcomes["refused"] += 1
            continue
        # A batch that fails is run again request by request, so it gives no wrong result.
        is_intermediate = value.depends_on_position or value.depends_on_batch_size
        if is_intermediate or (batched := run_graph(proto, [batch])) is None:
            outcomes["not compared"] += 1
            continue
        try:
            assert_claim_holds(value, separate, batched[0], row_count)
        except AssertionError as error:
            raise AssertionError(f"seed {seed}: {value}\n{new_text}\n{new_constants}") from error
        outcomes["admitted"] += 1
        text, constants, ranks[f"{name}y"] = new_text, new_constants, separate[0].ndim
    return outcomes


@pytest.mark.parametrize("first_seed", range(0, 24, 8))
def test_admitted_values_match_separate_runs(first_seed):
    outcomes = sum(map(check_random_graph, range(first_seed, first_seed + 8)), Counter())
    assert outcomes["admitted"] > 50
    assert outcomes["refused"] > 20
