"""Every tiling and both kinds of reduction, at sizes that fit none of them; and the functions."""

import math

import numpy as np
import pytest

from hal_gpu.tilings import TILINGS
from tests.fakes import parse_model
from tests.networks import NetworkBuilder

SHARED = next(name for name, tiling in TILINGS.items() if tiling.shared)


@pytest.mark.parametrize(
    "tiling",
    [
        n
        if n in (SHARED, "direct-4x16-8x1", "split-1x4-1x4x32")
        else pytest.param(n, marks=pytest.mark.slow)
        for n in TILINGS
    ],
)
def test_tilings(assert_matches_cpu, rng, tiling):
    net = NetworkBuilder()
    x = net.add_conv("x", 3, 20)
    x = net.add(
        "Conv", x, net.create_weights(74, 10, 2, 3), group=2, dilations=[2, 1], strides=[1, 2]
    )
    x = net.add("Reshape", x, [2, 74, -1])
    net.add("MatMul", net.add("Transpose", x, perm=[0, 2, 1]), x)
    x = rng.standard_normal((2, 3, 17, 19), np.float32)
    compiled = assert_matches_cpu(net.build_model(x.shape), x, tiling=tiling)
    assert all(tiling in node.type for node in compiled.profile(x).partitions[0].nodes[:2])


@pytest.mark.parametrize("tiling", [None, SHARED], ids=["serial", "cooperative"])
@pytest.mark.parametrize("shape", [(67, 37), (5, 4100), (3, 70_001)])
def test_reductions(assert_matches_cpu, rng, tiling, shape):
    text = """g (float[N, M] x) => (float[N, M] s, float[N, M] n, float[1, M] c, int64[N, 1] i) {
        s = Softmax(x)  n = LayerNormalization(x, one)
        c = ReduceMean(x, zero)  i = ArgMax<axis = 1>(x)
    }"""
    graph = parse_model(text, one=np.ones(shape[1], np.float32), zero=[0])
    assert_matches_cpu(graph, rng.standard_normal(shape, np.float32) + 3, tiling=tiling)


def compute_gelu(x):
    return x * np.vectorize(math.erfc)(-x / math.sqrt(2)) / 2


FUNCTIONS = {
    "Exp": (np.exp, 85, 2),
    "Log": (np.log, 1e38, 3),
    "Tanh": (np.tanh, 20, 4),
    "Sigmoid": (lambda x: 1 / (1 + np.exp(-x)), 80, 4),
    "Softplus": (lambda x: np.logaddexp(x, 0), 80, 6),
    "Erf": (np.vectorize(math.erf), 10, 4),
    "Gelu": (compute_gelu, 3, 18),
    "Sinh": (np.sinh, 89, 6),
    "Cosh": (np.cosh, 89, 6),
    "Asinh": (np.arcsinh, 1e30, 6),
    "Acosh": (np.arccosh, 1e30, 6),
    "Atanh": (np.arctanh, 1, 6),
    "Atan": (np.arctan, 1e6, 4),
    "Asin": (np.arcsin, 1, 6),
    "Acos": (np.arccos, 1, 6),
    "Sin": (np.sin, 3, 4),
    "Cos": (np.cos, 1.5, 4),
}


def assert_within(ulps, actual, exact, name):
    expected = exact.astype(np.float32)
    finite = np.isfinite(expected)
    np.testing.assert_array_equal(actual[~finite], expected[~finite], name)
    steps = np.maximum(np.spacing(np.abs(expected[finite])), np.finfo(np.float32).tiny)
    assert (np.abs(actual[finite] - exact[finite]) / steps).max() <= ulps, name


@np.errstate(all="ignore")
def test_functions_are_accurate_to_a_few_ulp(compile_on_gpu, rng):
    edges = [", ".join(f"float[N] {side}{name}" for name in FUNCTIONS) for side in "xy"]
    nodes = " ".join(f"y{name} = {name}(x{name})" for name in FUNCTIONS)
    inputs = {}
    for name, (_, max_input, _) in FUNCTIONS.items():
        sizes = np.concatenate(
            [np.geomspace(1e-20, max_input, 2000), rng.uniform(0, max_input, 2000)]
        )
        inputs[f"x{name}"] = np.float32([*sizes, *-sizes, 0, np.inf, np.nan])
    results = compile_on_gpu(parse_model(f"g ({edges[0]}) => ({edges[1]}) {{ {nodes} }}")).run(
        inputs
    )
    for name, (function, _, ulps) in FUNCTIONS.items():
        assert_within(ulps, results[f"y{name}"], function(inputs[f"x{name}"].astype(float)), name)


@np.errstate(all="ignore")
def test_pow_takes_negative_bases_and_special_values(compile_on_gpu, rng):
    special = [-np.inf, -3, -2, -1, -0.5, 0, 0.5, 1, 2, 3, np.inf, np.nan]
    x = np.float32([*np.repeat(special, len(special)), *rng.uniform(0, 50, 2000)])
    y = np.float32([*np.tile(special, len(special)), *rng.uniform(-20, 20, 2000)])
    compiled = compile_on_gpu(
        parse_model("g (float[N] x, float[N] y) => (float[N] z) { z = Pow(x, y) }")
    )
    webnn_limit = 32
    assert_within(webnn_limit, compiled.run({"x": x, "y": y})["z"], x.astype(float) ** y, "Pow")


@pytest.mark.parametrize(("source", "dtype"), [("uint32", "int64"), ("int8", "uint64")])
def test_a_cast_to_64_bits_extends_by_the_old_sign(compile_on_gpu, source, dtype):
    text = f"g ({source}[2] x) => ({dtype}[2] y) {{ y = CastLike(x, like) }}"
    x = np.array([-5, 5]).astype(source)
    result = compile_on_gpu(parse_model(text, like=np.zeros((), dtype))).run(x)["y"]
    np.testing.assert_array_equal(result, x.astype(dtype), strict=True)


@np.errstate(all="ignore")
def test_a_fused_cast_to_float16_still_rounds(compile_on_gpu, rng):
    text = "g (float[N] x) => (float[N] y) { h = Cast<to = 10>(x)  y = Cast<to = 1>(h) }"
    ties = [2049, 2051, 65519.9, 65520, 2**-25, 3 * 2**-25, np.nan, -np.inf]
    x = np.float32([*ties, *rng.standard_normal(2000) * np.geomspace(1e-9, 1e5, 2000)])
    np.testing.assert_array_equal(
        compile_on_gpu(parse_model(text)).run(x)["y"], x.astype(np.float16)
    )
