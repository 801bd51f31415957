"""Simulates drivers that are less exact than lavapipe, as far as WGSL allows."""

import numpy as np
import pytest

import hal
from hal_gpu.compiler import renderer, tuning
from hal_gpu.runtime import loaded
from hal_gpu.runtime.gpu import Gpu
from hal_gpu.tilings import TILINGS
from tests.fakes import parse_model
from tests.networks import NetworkBuilder


@pytest.mark.parametrize("ulps", [-2, 0, 2])
def test_quotients_and_roots_are_exact_where_the_drivers_are_not(
    compile_on_gpu, monkeypatch, rng, ulps
):
    for name, exact in (("divide_exactly", "dividend / divisor"), ("compute_sqrt", "sqrt(x)")):
        source = renderer._load_library()[name]
        assert exact in source
        coarse = f"bitcast<f32>(bitcast<i32>({exact}) + {ulps})"
        monkeypatch.setitem(renderer._load_library(), name, source.replace(exact, coarse))
    text = "g (float[N] a, float[N] b) => (float[N] q, float[N] r) { q = Div(a, b)  r = Sqrt(a) }"
    integers = np.arange(1, 1000)
    spread = rng.uniform(1, 2, (2, 4000)) * 2.0 ** rng.integers(-40, 40, (2, 4000))
    a, b = np.float32([*integers**2, *spread[0], 3e38]), np.float32([*integers, *-spread[1], 2e38])
    results = compile_on_gpu(parse_model(text)).run({"a": a, "b": b})
    np.testing.assert_array_equal(results["q"], a / b)
    np.testing.assert_array_equal(results["r"], np.sqrt(a))


@np.errstate(all="ignore")
def test_quotients_of_special_values(compile_on_gpu):
    special = np.float32([0, -0.0, 1, -3, 1e-30, 3e38, np.inf, -np.inf, np.nan])
    text = "g (float[9, 1] a, float[9] b) => (float[9, 9] q) { q = Div(a, b) }"
    actual = compile_on_gpu(parse_model(text)).run({"a": special[:, None], "b": special})["q"]
    np.testing.assert_allclose(actual, special[:, None] / special, rtol=2e-7, atol=2e-38)


def test_large_angles_are_reduced_without_the_driver(compile_on_gpu, get_executor, rng):
    text = "g (float[N] x) => (float[N] s, float[N] c) { s = Sin(x)  c = Cos(x) }"
    x = np.float32(np.geomspace(1e3, 3e38, 4000) * rng.choice([-1, 1], 4000))
    compiled = compile_on_gpu(parse_model(text))
    for actual, function in zip(compiled.run(x).values(), (np.sin, np.cos), strict=True):
        np.testing.assert_allclose(actual, function(x.astype(float)), rtol=0, atol=2e-7)
    assert not any(" sin(" in source for source in get_executor(compiled, x)._program.shaders)


def test_fused_nodes_round_as_if_they_were_not_fused(compile_on_gpu):
    text = """g (float[2] x, float[2] mask) => (float[2] blend, float[2] rounded) {
        kept = Mul(x, mask)  off = Sub(one, mask)  low = Mul(off, least)  blend = Add(kept, low)
        up = Add(x, magic)  rounded = Sub(up, magic)
    }"""
    graph = parse_model(text, one=np.float32(1), least=np.float32(-1e30), magic=np.float32(2**23))
    results = compile_on_gpu(graph).run({"x": np.float32([1.25, 2.75]), "mask": np.float32([1, 0])})
    np.testing.assert_array_equal(results["blend"], np.float32([1.25, -1e30]))
    np.testing.assert_array_equal(results["rounded"], [1, 3])


def test_a_long_run_is_split_into_short_submits(assert_matches_cpu, monkeypatch, rng):
    monkeypatch.setattr(loaded, "MAX_WORK_PER_SUBMIT", 100_000)
    net, x = NetworkBuilder(), rng.standard_normal((256, 24), np.float32)
    net.add("Softmax", net.add_linear("x", 24, 32))
    compiled = assert_matches_cpu(net.build_model(x.shape), x, tiling="direct-4x4-8x8")
    assert [node.name for node in compiled.profile(x).partitions[0].nodes] == [
        "matmul0",
        "softmax2",
    ]
    submits, submit = [], Gpu.submit
    monkeypatch.setattr(Gpu, "submit", lambda *args: submits.append(submit(*args)))
    compiled.run(x)
    assert len(submits) >= 256 * 24 * 32 * 3 // 100_000


def test_only_tilings_that_fit_are_used(gpu, compile_on_gpu, override_target, monkeypatch):
    override_target(software=False, threads=128, shared_bytes=8192)
    monkeypatch.setattr(gpu.open(), "target", gpu.target)
    monkeypatch.setattr(gpu.open(), "timings", {})
    seconds = {
        name: 1 / tiling.threads**3 / (1 + tiling.shared) for name, tiling in TILINGS.items()
    }
    monkeypatch.setattr(tuning, "measure_tilings", lambda *_: seconds)
    net = NetworkBuilder()
    net.add_linear("x", 128, 128)
    (node,) = (
        compile_on_gpu(net.build_model([128, 128]))
        .profile(np.ones((128, 128), "f"))
        .partitions[0]
        .nodes
    )
    assert node.type.startswith("matmul split")
    with pytest.raises(hal.OptionError, match="past the limits"):
        compile_on_gpu(net.build_model([128, 128]), tiling="shared-4x4-16x16")


def test_int64_is_exact_as_pairs_of_words(compile_on_gpu, override_target, rng):
    override_target(features=frozenset())
    edges = [0, 1, -1, 2**31, -(2**31), 2**32 - 1, 2**40 + 2**16 + 1, 2**63 - 1, -(2**63)]
    a = np.array([*edges, *rng.integers(-(2**63), 2**63, 200) >> rng.integers(0, 64, 200)])
    b = np.concatenate([a[:20], rng.permutation(a)[20:]])
    halved = (a // 2).astype(np.float32)
    expected = {
        "Add(a, b)": a + b,
        "Sub(a, big)": a - np.int64(-(2**40) - 7),
        "Mul(a, b)": a * b,
        "Abs(a)": np.abs(a),
        "Less(a, b)": a < b,
        "Equal(a, b)": a == b,
        "CumSum(a, zero)": np.cumsum(a),
        "Cast<to = 1>(a)": a.astype(np.float32),
        "Cast<to = 3>(a)": a.astype(np.int8),
        "Cast<to = 9>(a)": a != 0,
        "Cast<to = 7>(f)": halved.astype(np.int64),
    }
    types = (value.dtype.name.removesuffix("float32") or "float" for value in expected.values())
    outputs = ", ".join(f"{dtype}[N] y{n}" for n, dtype in enumerate(types))
    nodes = " ".join(f"y{n} = {node}" for n, node in enumerate(expected))
    text = f"g (int64[N] a, int64[N] b, float[N] f) => ({outputs}) {{ {nodes} }}"
    results = compile_on_gpu(parse_model(text, big=-(2**40) - 7, zero=0)).run(
        {"a": a, "b": b, "f": halved}
    )
    for actual, (node, expected_value) in zip(results.values(), expected.items(), strict=True):
        np.testing.assert_array_equal(actual, expected_value, node, strict=True)


def test_token_ids_need_no_int64_feature(assert_matches_cpu, override_target, rng):
    override_target(features=frozenset())
    text = "g (int64[3] i) => (int64[3, 1] y) { rows = Gather(t, i)  y = ArgMax<axis = 1>(rows) }"
    compiled = assert_matches_cpu(
        parse_model(text, t=rng.standard_normal((9, 5), np.float32)), np.array([8, 0, -2])
    )
    with pytest.raises(hal.InputError, match="out of range"):
        compiled.run(np.array([2**32, 0, 0]))
