"""Tests that test_webgpu.py runs in a process with the software adapter."""

import multiprocessing
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

import hal
from hal_providers import support
from tests.fakes import CHAIN, ROOT, compute_chain, parse_model

DIGITS = ROOT / "examples" / "digits.onnx"
X = np.random.default_rng(0).standard_normal((3, 4), np.float32)


def compile_on_webgpu(source, *fallback_backends, **options):
    return hal.compile(source, backends=["webgpu", *fallback_backends], **options)


def get_placement(compiled):
    return [(part.backend, list(part.nodes)) for part in compiled.plan.partitions]


def test_software_adapter_is_simulated_and_not_selected_automatically():
    assert hal.get_backend("webgpu").device.simulated
    assert "webgpu" not in hal.compile(DIGITS).plan.backends


def test_model_runs_on_webgpu_before_and_after_saving(tmp_path):
    x = np.load(ROOT / "examples" / "digits.npy")[:5]
    (expected,) = ReferenceEvaluator(str(DIGITS)).run(None, {"image": x})
    with compile_on_webgpu(DIGITS) as compiled:
        compiled.save(tmp_path / "saved")
        for compiled_model in (compiled, hal.load_compiled(tmp_path / "saved")):
            np.testing.assert_allclose(compiled_model.run(x)["probabilities"], expected, atol=1e-5)
        assert any("Conv" in node.type for node in compiled.profile(x).partitions[0].nodes)


DET = "g (float[2,2,2] x) => (float[2] y) { [a] a = Relu(x) [det] d = Det(a) [b] y = Neg(d) }"


def test_node_assigned_to_the_cpu_is_declined():
    with pytest.raises(hal.UnsupportedError, match="does not assign this Det"):
        compile_on_webgpu(parse_model(DET))
    expected = [("webgpu", ["a"]), ("cpu", ["det"]), ("webgpu", ["b"])]
    assert get_placement(compile_on_webgpu(parse_model(DET), "cpu")) == expected


def test_session_with_cpu_fallback_is_rejected(monkeypatch):
    monkeypatch.setattr(
        support, "get_unsupported_reasons", lambda graph, *arguments: [None] * len(graph.ops)
    )
    with pytest.raises(hal.BackendError, match="det in the whole model"):
        compile_on_webgpu(
            parse_model(DET.replace("[2,2,2]", "[40,2,2]").replace("[2] y", "[40] y")), cache=False
        )


def test_plan_is_not_cached_after_out_of_memory_error(monkeypatch):
    def raise_out_of_memory(*arguments):
        raise RuntimeError("vkAllocateMemory failed with VK_ERROR_OUT_OF_DEVICE_MEMORY")

    with monkeypatch.context() as patch:
        patch.setattr(support, "_query_assignment", raise_out_of_memory)
        with pytest.warns(hal.HalWarning, match="OUT_OF_DEVICE_MEMORY"):
            assert compile_on_webgpu(DIGITS, "cpu").plan.backends == ["cpu"]
    assert compile_on_webgpu(DIGITS, "cpu").plan.backends == ["webgpu"]


def test_unknown_operator_does_not_affect_other_operators():
    text = "g (float[4] x) => (float[4] y) { [a] a = Relu(x) [odd] y = acme.Odd(a) }"
    graph = hal.plugin.Graph(hal.load(parse_model(text, domains=', "acme": 1')).ir)
    first, second = hal.get_backend("webgpu").supported(graph)
    assert first is None
    assert "Odd" in second


def test_arithmetic_on_sizes_does_not_split_a_model():
    text = """g (float[N, 4] x) => (float[?, ?, ?] y) {
        r = Relu(x) s = Shape(r) n = Gather(s, first) t = Concat<axis=0>(n, trailing) y = Reshape(r, t)
    }"""
    compiled = compile_on_webgpu(parse_model(text, first=[0], trailing=[2, 2]))
    np.testing.assert_array_equal(compiled.run(X)["y"], np.maximum(X, 0).reshape(3, 2, 2))
    assert "sizes may run on the host" in str(compiled.plan)


def test_transposes_that_onnx_runtime_moves_or_merges_do_not_split_a_model():
    text = """g (float[N, 2, 2] x) => (float[?, ?, ?] y) {
        a = Transpose<perm=[0, 2, 1]>(x) b = Relu(a) c = Transpose<perm=[1, 0, 2]>(b) y = Neg(c)
    }"""
    x = X.reshape(3, 2, 2)
    y = compile_on_webgpu(parse_model(text)).run(x)["y"]
    np.testing.assert_array_equal(y, -np.maximum(x, 0).transpose(2, 0, 1))


def test_arithmetic_on_data_is_not_mistaken_for_sizes():
    with pytest.raises(hal.UnsupportedError):
        compile_on_webgpu(parse_model("g (int64[2] x) => (int64[2] y) { y = Mul(x, x) }"))


def test_known_bug_is_declined_or_rewritten():
    with pytest.raises(hal.UnsupportedError, match="overflows in ReduceLogSumExp"):
        compile_on_webgpu(parse_model("g (float[4] x) => (float[1] y) { y = ReduceLogSumExp(x) }"))
    x = np.linspace(-9, -5, 16).astype(np.float16)
    compiled_float16 = compile_on_webgpu(
        parse_model("g (float16[16] x) => (float16[16] y) { y = Sigmoid(x) }")
    )
    np.testing.assert_allclose(
        compiled_float16.run(x)["y"], 1 / (1 + np.exp(-x.astype(float))), rtol=2e-3
    )


@pytest.mark.parametrize(
    ("shape", "body", "constants", "backend"),
    [
        ((2, 5), "Slice(x, s, e, a, t)", {"s": [2], "e": [0], "a": [1], "t": [-1]}, "cpu"),
        ((2, 5), "Slice(x, s, e, a, t)", {"s": [-1], "e": [-9], "a": [1], "t": [-2]}, "webgpu"),
        ((1, 3, 4, 2), 'Resize<mode="linear">(x, "", s)', {"s": np.float32([1, 2, 2, 1])}, "cpu"),
        ((1, 3, 4, 2), 'Resize<mode="linear">(x, "", "", n)', {"n": [1, 6, 8, 2]}, "cpu"),
        ((1, 3, 4, 2), 'Resize<mode="linear">(x, "", "", n)', {"n": [1, 3, 8, 4]}, "webgpu"),
        ((3, 4, 2), 'Resize<mode="linear">(x, "", s)', {"s": np.float32([1, 2, 2])}, "webgpu"),
        ((2, 2, 2), "Conv<pads=[0, 1]>(x, x)", {}, "cpu"),
        ((2, 2, 2), 'Conv<auto_pad="SAME_UPPER">(x, x)', {}, "cpu"),
        ((2, 2, 3), "Conv<pads=[0, 1], strides=[2]>(x, x)", {}, "webgpu"),
        ((2, 6, 5, 5), "Conv(x, w)", {"w": X.repeat(18).reshape(4, 6, 3, 3)}, "webgpu"),
        ((1, 4, 3), "ConvTranspose<group=2>(x, w)", {"w": X.reshape(4, 1, 3)}, "cpu"),
        ((4, 4), "Gemm(x, x, c)", {"c": np.float32(3)}, "webgpu"),
        ((), "Tile(x, r)", {"r": np.int64([])}, "cpu"),
        ((2, 3, 4), "LayerNormalization<axis=1>(x, w)", {"w": X.ravel()[:4]}, "cpu"),
    ],
)
def test_forms_with_kernel_bugs_match_reference(shape, body, constants, backend):
    x = np.random.default_rng(0).standard_normal(shape, np.float32)
    input_type = f"float{list(shape)}" if shape else "float"
    graph = parse_model(f"g ({input_type} x) => (float[] y) {{ y = {body} }}", **constants)
    compiled = compile_on_webgpu(graph, "cpu")
    expected = hal.compile(graph, backends=["reference"]).run(x)["y"]
    np.testing.assert_allclose(compiled.run(x)["y"], expected, atol=1e-5)
    assert compiled.plan.backends == [backend]


def generate_floats(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def assert_matches_reference(compiled, graph, *inputs):
    feed = {desc.name: value for desc, value in zip(compiled.inputs, inputs, strict=True)}
    expected = hal.compile(graph, backends=["reference"]).run(feed)["y"]
    np.testing.assert_allclose(compiled.run(feed)["y"], expected, atol=1e-5, strict=True)


@pytest.mark.parametrize(
    "body",
    [
        'y = Conv(x, w, "")',
        'y = ConvTranspose(x, w, "")',
        'y = LayerNormalization(x, scale, "")',
        'y, "", "" = LayerNormalization(x, scale)',
        'y, z = Split<num_outputs=2, axis=1>(x, "")',
        'y = Clip(x, "", limit)',
    ],
)
def test_empty_name_omits_an_optional_operand(body):
    constants = {
        "w": generate_floats(2, 2, 2, 2),
        "scale": generate_floats(4),
        "limit": np.float32(0),
    }
    graph = parse_model(f"g (float[1, 2, 4, 4] x) => (float[] y) {{ {body} }}", **constants)
    assert_matches_reference(compile_on_webgpu(graph), graph, generate_floats(1, 2, 4, 4))


@pytest.mark.parametrize(
    ("body", "empty_shape"),
    [
        ("t = Transpose<perm=[0, 2, 1]>(x) y = MatMul(x, t)", (1, 2, 0)),
        ('y = Einsum<equation="bij,bkj->bik">(x, x)', (1, 2, 0)),
        ("y = Conv(x, w)", (0, 2, 3)),
        ("y = Softmax<axis=2>(x)", (0, 2, 3)),
        # In these, no input is empty.
        (
            "s = Slice(x, one, end, two) t = Transpose<perm=[0, 2, 1]>(s) y = MatMul(s, t)",
            (1, 2, 1),
        ),
        ("s = Slice(x, one, end, zero) y = Softmax<axis=2>(s)", (1, 2, 3)),
    ],
)
def test_call_with_an_empty_tensor_runs_on_the_fallback_or_raises(body, empty_shape):
    opset = 21 if "Einsum" in body else 11  # the guard nodes must exist in old opsets too
    constants = {"zero": [0], "one": [1], "two": [2], "end": [99], "w": generate_floats(2, 2, 1)}
    graph = parse_model(f"g (float[N, 2, L] x) => (float[] y) {{ {body} }}", opset, **constants)
    compiled = compile_on_webgpu(graph)
    with pytest.raises(hal.UnsupportedError, match="empty tensor"):
        compiled.run(generate_floats(*empty_shape))
    assert_matches_reference(compiled, graph, generate_floats(2, 2, 3))
    with pytest.warns(hal.HalWarning, match="empty tensor"):
        assert_matches_reference(
            compile_on_webgpu(graph, "cpu"), graph, generate_floats(*empty_shape)
        )


def test_softmax_before_opset_13_normalizes_over_several_axes():
    graph = parse_model("g (float[N, 2, 3] x) => (float[] y) { y = Softmax<axis=1>(x) }", 11)
    x = generate_floats(2, 2, 3)
    expected = np.exp(x) / np.exp(x).sum((1, 2), keepdims=True)
    np.testing.assert_allclose(compile_on_webgpu(graph).run(x)["y"], expected, rtol=1e-5)


def test_empty_key_value_cache_stays_on_the_provider():
    graph = parse_model("""g (float[P, 4] past, float[S, 4] x) => (float[] y) {
        k = Relu(x) all = Concat<axis=0>(past, k) t = Transpose(all) y = MatMul(t, all)
    }""")
    assert_matches_reference(
        compile_on_webgpu(graph), graph, generate_floats(0, 4), generate_floats(3, 4)
    )


def test_hints_reach_the_provider():
    compiled = compile_on_webgpu(
        parse_model(CHAIN), "cpu", hints={"webgpu": {"forceCpuNodeNames": "exp"}}
    )
    assert get_placement(compiled)[-1] == ("cpu", ["exp"])
    with pytest.raises(hal.OptionError, match="Invalid preferred layout: zz"):
        compile_on_webgpu(parse_model(CHAIN), hints={"webgpu": {"preferredLayout": "zz"}})
    with pytest.raises(hal.HalError, match="pass them to compile"):
        compiled.run(X, hints={"webgpu": {"preferredLayout": "NCHW"}})


def test_bound_call_sees_new_input():
    x, y = X.copy(), np.empty_like(X)
    call = compile_on_webgpu(parse_model(CHAIN)).bind({"x": x}, {"y": y})
    for _ in range(2):
        x += 1
        call()
        np.testing.assert_allclose(y, compute_chain(x), rtol=1e-5)


def test_threads_share_the_device():
    def run_repeatedly(index):
        with compile_on_webgpu(parse_model(CHAIN), cache=False) as compiled:
            for _ in range(20):
                np.testing.assert_allclose(
                    compiled.run(X - index)["y"], compute_chain(X - index), 1e-5
                )

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(run_repeatedly, range(8)))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_forked_child_gets_an_error_and_not_a_hang():
    compiled = compile_on_webgpu(parse_model(CHAIN))
    compiled.run(X)

    def check_child():
        with pytest.raises(hal.HalError, match="forked"):
            compiled.run(X)

    process = multiprocessing.get_context("fork").Process(target=check_child, daemon=True)
    process.start()
    process.join(60)
    assert process.exitcode == 0
