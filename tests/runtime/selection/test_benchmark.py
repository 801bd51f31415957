"""Automatic backend selection, between fake devices that are timed by a fake clock."""

import numpy as np
import onnx
import pytest

import hal
from tests.fakes import CHAIN, FakePlugin, compute_chain, parse_model
from tests.runtime.execution.symbolic_plugin import SymbolicPlugin

X = np.float32([[1, -2, 3, -4]])


class FakeClock:
    """Advances 1 ms per reading, which is the time of a cpu run. Fake devices add their own."""

    now = 0.0

    def perf_counter(self):
        self.now += 1e-3
        return self.now


@pytest.fixture
def add_device(register, monkeypatch, cache_dir):
    monkeypatch.setattr("hal.runtime.selection.benchmark.time", clock := FakeClock())

    def add_device(name, milliseconds, on_inputs=None, plugin_type=FakePlugin, **settings):
        def on_run(inputs):
            clock.now += (milliseconds - 1) * 1e-3
            fake.events.append("run")
            if on_inputs:
                on_inputs(inputs)

        fake = register(plugin_type(name, on_run=on_run, **settings))
        return fake

    return add_device


def compile_and_run(source=None, x=X, **options):
    compiled = hal.compile(source or parse_model(CHAIN), **options)
    np.testing.assert_allclose(compiled.run(x)["y"], compute_chain(x), rtol=1e-6)
    return compiled


def get_verdicts(compiled):
    return {m.backends[0]: m.verdict for m in compiled.plan.measurements}


def test_one_real_device_needs_no_benchmark(add_device):
    simulator = add_device("simulator", 0.1, simulated=True)
    assert (
        compile_and_run().plan.backends,
        compile_and_run().plan.measurements,
        simulator.graphs,
    ) == (
        ["cpu"],
        [],
        [],
    )


def test_the_fastest_wins_and_the_others_are_closed(add_device):
    slow, fast = add_device("slow", 0.6, type="gpu"), add_device("fast", 0.5)
    compiled = compile_and_run()
    assert get_verdicts(compiled) == {"cpu": "not faster", "slow": "not faster", "fast": "chosen"}
    assert (compiled.plan.backends, slow.executor_count, fast.executor_count) == (["fast"], 0, 1)
    assert "0.500" in str(compiled.plan)


def test_a_slower_accelerator_loses_to_the_cpu(add_device):
    add_device("slow", 1.2)
    assert compile_and_run().plan.backends == ["cpu"]


@pytest.mark.parametrize("x", [X, X * 0], ids=["data", "zeros"])
def test_inaccurate_and_failing_devices_are_discarded(add_device, x):
    def replace_add_with_sub(graph, context):
        graph.ir.graph[2].op_type = "Sub"

    add_device("wrong", 0.1, on_compile=replace_add_with_sub)
    add_device("crashes", 0.1, on_inputs=lambda _: 1 / 0)
    add_device("uncompilable", 0.1, on_compile=lambda *_: 1 / 0)
    compiled = compile_and_run(x=np.repeat(x, 2, 0))
    verdicts = get_verdicts(compiled)
    assert compiled.plan.backends == ["cpu"]
    assert "differs from the CPU" in verdicts["wrong"]
    assert "ZeroDivisionError" in verdicts["crashes"]
    assert "failed to compile" in verdicts["uncompilable"]


def test_low_power_prefers_an_npu(add_device):
    add_device("card", 0.1, type="gpu")
    add_device("npu", 0.8)
    assert (compile_and_run().plan.backends, compile_and_run(power="low-power").plan.backends) == (
        ["card"],
        ["npu"],
    )


def test_the_selection_is_cached(add_device, tmp_path):
    onnx.save(parse_model(CHAIN), path := tmp_path / "model.onnx")
    slow, fast = add_device("slow", 3), add_device("fast", 0.5)
    first = compile_and_run(path)
    slow.events.clear(), fast.events.clear()
    assert compile_and_run(path).plan == first.plan == hal.explain(path)
    assert (slow.events, fast.events, len(fast.graphs)) == ([], ["run"], 1)


def test_a_static_plan_is_used_only_for_the_measured_shape(add_device):
    fast = add_device("fast", 0.5, dynamic_shapes=False)
    compiled = compile_and_run()
    for x, backends in ((X, ["fast"]), (np.repeat(X, 3, 0), ["cpu"]), (X, ["fast"])):
        compiled.run(x)
        assert compiled.plan.backends == backends
    assert len(fast.graphs) == 1


@pytest.mark.parametrize(("min_row_count", "backends"), [(1, ["fast"]), (2, ["cpu"])])
def test_a_symbolic_plan_gets_every_shape_once_it_is_checked(add_device, min_row_count, backends):
    def accepts(dimensions):
        return dimensions["N"] >= min_row_count

    fast = add_device("fast", 0.5, plugin_type=SymbolicPlugin, accepts=accepts)
    compiled = compile_and_run()
    assert compiled.plan.backends == ["fast"]
    compile_count = len(fast.graphs)
    compiled.run(np.repeat(X, 3, 0))
    assert (compiled.plan.backends, len(fast.graphs)) == (backends, compile_count)


def test_the_budget_stops_the_trials(add_device):
    add_device("first", 30_000, type="gpu")
    second = add_device("second", 0.1)
    assert ("not tried" in get_verdicts(compile_and_run())["second"], second.graphs) == (True, [])


def create_quantized_model():
    rng, weights, nodes = np.random.default_rng(0), {"s": np.float32(0.03), "z": np.int8(0)}, ""
    for i in range(6):
        weights[f"w{i}"] = np.float32(rng.standard_normal((64, 64)) / 8)
        nodes += f"q{i} = QuantizeLinear(x{i}, s, z) d{i} = DequantizeLinear(q{i}, s, z) t{i} = MatMul(d{i}, w{i}) x{i + 1} = Neg(t{i}) "
    return parse_model(f"g (float[8, 64] x0) => (float[8, 64] x6) {{ {nodes} }}", **weights)


@pytest.mark.parametrize(
    ("scale_factor", "verdict"), [(1.001, "chosen"), (1.5, "differs from the CPU")]
)
def test_rounding_differences_in_a_quantized_model_are_accepted(add_device, scale_factor, verdict):
    def scale_input(inputs):
        inputs[0] *= np.float32(scale_factor)  # at 1.001, some values round differently

    add_device("npu", 0.1, on_inputs=scale_input)
    x = np.random.default_rng(1).standard_normal((8, 64), np.float32)
    compiled, cpu = (
        hal.compile(create_quantized_model()),
        hal.compile(create_quantized_model(), backends="cpu"),
    )
    assert not np.allclose(cpu.run(x * np.float32(scale_factor))["x6"], cpu.run(x)["x6"], atol=0.01)
    compiled.run(x.copy())
    assert verdict in get_verdicts(compiled)["npu"]


def test_a_model_with_random_outputs_stays_on_the_cpu_with_a_reason(add_device):
    add_device("fast", 0.1)
    text = "g (float[1, 4] x) => (float[1, 4] y) { [noise] r = RandomNormalLike(x)  y = Add(x, r) }"
    (compiled := hal.compile(parse_model(text))).run(X)
    assert (compiled.plan.backends, "noise" in get_verdicts(compiled)["fast"]) == (["cpu"], True)


@pytest.mark.parametrize(
    ("nodes", "x"),
    [
        ("i = Cast<to = 6>(x)  a = Gather(w, i)", np.arange(32)),
        ("m = Sub(one, x)  n = Mul(m, low)  s = Add(n, w)  a = Softmax(s)", np.arange(32) < 20),
        ("d = Add(x, x)  a = Floor(d)", np.arange(32) % 4 / 2),
    ],
    ids=["token ids", "mask", "steps"],
)
@pytest.mark.parametrize("scale_factor", [0, 0.9])
def test_a_discontinuous_model_does_not_widen_the_tolerance(add_device, nodes, x, scale_factor):
    def scale_input(inputs):
        inputs[0] *= np.float32(scale_factor)

    add_device("npu", 0.1, on_inputs=scale_input, supported_ops={"Neg"})
    weights = {
        "w": np.float32(np.sin(np.arange(32))),
        "one": np.float32(1),
        "low": np.float32(-1e9),
    }
    text = f"g (float[32] x) => (float[32] y) {{ {nodes}  y = Neg(a) }}"
    (compiled := hal.compile(parse_model(text, **weights))).run(np.float32(x))
    (trial,) = (m for m in compiled.plan.measurements if "npu" in m.backends)
    assert "differs from the CPU" in trial.verdict


@pytest.fixture
def model_path(tmp_path):
    onnx.save(parse_model(CHAIN), tmp_path / "model.onnx")
    return tmp_path / "model.onnx"


def test_a_backend_that_is_slow_to_compile_is_tried_last(add_device):
    queried_types = []
    add_device(
        "tensorrt", 0.1, type="gpu", supported_ops=lambda op: queried_types.append(op.type) or True
    )
    add_device("cuda", 30_000, type="gpu")
    hal.get_backend("tensorrt").slow_compile = True
    results = get_verdicts(compile_and_run())
    assert (results["cuda"], queried_types) == ("not faster", [])
    assert "not tried" in results["tensorrt"]


def test_the_next_compilation_resumes_with_the_untried_candidates(add_device, model_path):
    first, second = (
        add_device("first", 30_000, type="gpu"),
        add_device("second", 30_000, type="gpu"),
    )
    add_device("third", 0.1)
    assert compile_and_run(model_path).plan.backends == ["cpu"]
    first.events.clear()
    assert compile_and_run(model_path).plan.backends == ["cpu"]
    second.events.clear()
    expected = dict.fromkeys(["cpu", "first", "second"], "not faster") | {"third": "chosen"}
    assert get_verdicts(compile_and_run(model_path)) == expected
    assert (first.events, second.events) == ([], [])
    assert hal.explain(model_path).backends == ["third"]


@pytest.mark.parametrize("error", [MemoryError, RuntimeError])
@pytest.mark.parametrize("stage", ["supported_ops", "on_compile", "on_inputs"])
def test_a_candidate_that_failed_is_tried_again(add_device, model_path, tmp_path, stage, error):
    errors = [error("out of memory")]

    def raise_pending_error(*arguments):
        if errors:
            raise errors[0]
        return True

    add_device("fast", 0.1, **{stage: raise_pending_error})
    compiled = compile_and_run(model_path)
    assert (compiled.plan.backends, "discarded" in get_verdicts(compiled)["fast"]) == (
        ["cpu"],
        True,
    )
    compiled.save(tmp_path / "model.hal")
    errors.clear()
    assert compile_and_run(model_path).plan.backends == ["fast"]
    with pytest.warns(hal.HalWarning, match="'fast' was offline or failing"):
        (loaded := hal.load_compiled(tmp_path / "model.hal")).run(X)
    assert loaded.plan.backends == ["fast"]


def test_a_selection_is_repeated_when_an_offline_device_returns(add_device, model_path):
    add_device("slow", 0.8), add_device("fast", 0.1)
    for offline_reason, expected in (("unplugged", ["slow"]), (None, ["fast"])):
        hal.get_backend("fast").offline_reason = offline_reason
        assert compile_and_run(model_path).plan.backends == expected


def test_empty_inputs_defer_the_selection(add_device):
    fast = add_device("fast", 0.1)
    compiled = compile_and_run(x=X[:0])
    assert (compiled.plan.backends, fast.graphs) == (["cpu"], [])
    compiled.run(X)
    assert compiled.plan.backends == ["fast"]


def replace_graph(text, **weights):
    """Return an `on_compile` callback that makes the device compute `text`."""

    def on_compile(graph, context):
        graph.ir.graph = hal.load(parse_model(text, **weights)).ir.graph

    return on_compile


@pytest.mark.parametrize(
    ("operator", "expected"), [("Identity", "chosen"), ("Neg", "differs from the CPU")]
)
def test_after_a_float16_overflow_on_the_cpu_only_a_correct_device_is_accepted(
    add_device, operator, expected
):
    signature = "g (float16[8] x) => (float16[8] y)"
    add_device("npu", 0.1, on_compile=replace_graph(f"{signature} {{ y = {operator}(x) }}"))
    nodes = (
        "a = Mul(x, x)  b = Concat<axis = 0>(a, a)  c, d = Split<num_outputs = 2>(b)  y = Sqrt(c)"
    )
    proto, x = parse_model(f"{signature} {{ {nodes} }}"), np.arange(300, 308, dtype=np.float16)
    assert np.isinf(hal.compile(proto, backends="cpu").run(x)["y"]).all()
    (compiled := hal.compile(proto)).run(x)
    assert expected in get_verdicts(compiled)["npu"]


@pytest.mark.parametrize(
    ("scale_factor", "expected"), [(1, "chosen"), (1.05, "differs from the CPU")]
)
def test_with_int8_activations_on_the_cpu_only_an_exact_device_is_accepted(
    add_device, scale_factor, expected
):
    rng = np.random.default_rng(0)
    levels = rng.integers(16, size=(16, 64), dtype=np.uint8)
    packed = (levels[:, ::2] | levels[:, 1::2] << 4).reshape(16, 2, 16)
    signature = "g (float[4, 64] x) => (float[4, 16] y)"
    weights = np.float32((levels.T - 8.0) * scale_factor)
    add_device(
        "npu", 0.1, on_compile=replace_graph(f"{signature} {{ y = MatMul(x, w) }}", w=weights)
    )
    node = "MatMulNBits<K = 64, N = 16, bits = 4, block_size = 32, accuracy_level = 4>(x, w, s)"
    text = f"{signature} {{ y = com.microsoft.{node} }}"
    proto = parse_model(text, domains=', "com.microsoft": 1', w=packed, s=np.ones(32, np.float32))
    (compiled := hal.compile(proto)).run(rng.standard_normal((4, 64), np.float32))
    assert expected in get_verdicts(compiled)["npu"]
