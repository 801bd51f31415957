import multiprocessing
import os
import pickle
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import onnx
import pytest

import hal
from hal.runtime.compiled_model import get_runner
from tests.fakes import CHAIN, DIGITS, ROOT, FakePlugin, compute_chain, parse_model

X = np.float32([[1, -2, 3, -4], [0, 5, -6, 7]])
TWO_INPUT_MODEL = (
    "g (float[N, 2] a, int32[N] b) => (float[N, 2] y, int32[N] z) { y = Neg(a) z = Abs(b) }"
)
VALID_INPUTS = {"a": np.ones((1, 2), np.float32), "b": np.int32([1])}
on_both_backends = pytest.mark.parametrize("backend", ["cpu", "reference"])


def compile_identity(kind, backend="cpu"):
    return hal.compile(
        parse_model(f"g ({kind} x) => ({kind} y) {{ y = Identity(x) }}"), backends=backend
    )


def to_unaligned(array):
    return np.frombuffer(b"\0" + array.tobytes(), array.dtype, offset=1).reshape(array.shape)


@pytest.mark.parametrize(
    "convert",
    [
        np.float64,
        np.int64,
        np.ndarray.tolist,
        np.asfortranarray,
        to_unaligned,
        lambda x: x.astype(">f4"),
        lambda x: np.repeat(x, 2, 1)[:, ::2],
        lambda x: np.frombuffer(x.tobytes(), x.dtype).reshape(x.shape),
    ],
)
def test_inputs_are_converted_when_that_is_lossless(convert):
    compiled = hal.compile(parse_model(CHAIN))
    for x in (X, convert(X)):
        np.testing.assert_allclose(compiled.run(x)["y"], compute_chain(X), rtol=1e-6, strict=True)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"a": VALID_INPUTS["a"]}, r"missing input 'b' \(int32\[N\]\)"),
        (VALID_INPUTS | {"bb": 1}, "no input 'bb'; did you mean 'b'"),
        (VALID_INPUTS["a"], "dict of inputs"),
        (
            VALID_INPUTS | {"a": np.ones(2)},
            r"'a' must be float32\[N, 2\], but got float32\[2\].*rank",
        ),
        (VALID_INPUTS | {"a": np.ones((1, 3))}, "Axis 1 must have size 2, not 3"),
        (VALID_INPUTS | {"b": [1.5]}, "'b' must be int32.*truncated"),
        (VALID_INPUTS | {"b": [2**31]}, "do not fit"),
        (VALID_INPUTS | {"b": [2**70]}, "at most 64 bits"),
        (VALID_INPUTS | {"b": ["1"]}, "real numbers"),
        (VALID_INPUTS | {"b": None}, "got None"),
        (VALID_INPUTS | {"b": [1, 2]}, "N=2, but input 'a' has N=1"),
        (VALID_INPUTS | {"a": [[1e39, 0]]}, "too large for float32"),
        (VALID_INPUTS | {"a": [[2**24 + 1, 0]]}, "exactly"),
        (VALID_INPUTS | {"a": [[1j, 0]]}, "complex"),
        (VALID_INPUTS | {"a": [[1], [1, 2]]}, "not an array"),
        (VALID_INPUTS | {"a": np.ma.masked_equal([[1.0, 2]], 1)}, "masked"),
    ],
)
def test_the_error_names_the_invalid_input(inputs, message):
    compiled = hal.compile(parse_model(TWO_INPUT_MODEL))
    compiled.run(VALID_INPUTS)
    with pytest.raises(hal.InputError, match=message):
        compiled.run(inputs)


def test_floats_for_a_quantized_input_suggest_quantize():
    graph = parse_model(
        "g (int8[1] q) => (float[1] y) { y = DequantizeLinear(q, s) }", s=np.float32(0.5)
    )
    compiled = hal.compile(graph)
    with pytest.raises(hal.InputError, match=r"desc\.quant\.quantize"):
        compiled.run([3.0])
    assert compiled.run(compiled.inputs[0].quant.quantize([3.0]))["y"] == 3


def test_outputs_are_selected_by_name_in_order():
    compiled = hal.compile(parse_model(TWO_INPUT_MODEL))
    assert (list(compiled.run(VALID_INPUTS)), list(compiled.run(VALID_INPUTS, outputs=["z"]))) == (
        ["y", "z"],
        ["z"],
    )
    with pytest.raises(hal.InputError, match="no output 'w'"):
        compiled.run(VALID_INPUTS, outputs=["w"])


def test_shapes_fix_and_bound_dimensions():
    compiled = hal.compile(parse_model(CHAIN), shapes={"x": ((2, 8), 4)})
    assert compiled.inputs[0].ranges == {"N": (2, 8)}
    compiled.run(X)
    with pytest.raises(hal.InputError, match=r"range 2\.\.8, not 1"):
        compiled.run(X[:1])
    fixed = hal.compile(parse_model(CHAIN), shapes={"x": (1, 4)})
    assert (fixed.inputs[0].shape, fixed.plan.shapes) == ((1, 4), {"x": (1, 4)})
    for shapes in ({"x": (1, 5)}, {"x": (1,)}, {"z": (1,)}, {"x": ((3, 2), 4)}):
        with pytest.raises(hal.OptionError, match="shapes"):
            hal.compile(parse_model(CHAIN), shapes=shapes)


def test_an_executors_ranges_are_enforced(register, monkeypatch):
    monkeypatch.setattr("tests.fakes._Executor.input_ranges", lambda _: {"x": {0: (1, 1)}})
    register(FakePlugin())
    with pytest.raises(hal.InputError, match=r"range 1\.\.1"):
        hal.compile(parse_model(CHAIN), backends="fake").run(X)


@on_both_backends
def test_results_belong_to_the_caller(backend):
    graph = parse_model(
        "g (float[2, 4] x) => (float[2, 4] x, float[2, 4] y, float[1] w) { y = Identity(x) }",
        w=np.float32([3]),
    )
    compiled, x = hal.compile(graph, backends=backend), X.copy()
    for result in compiled.run(x).values():
        result[...] = 9
    second_outputs = compiled.run(x)
    assert second_outputs["w"] == 3
    for array in (x, second_outputs["x"], second_outputs["y"]):
        np.testing.assert_array_equal(array, X)


@on_both_backends
@pytest.mark.parametrize(
    "texts", [["é", "日本"], np.array(["é", "日本"]), np.array(["é".encode(), "日本".encode()])]
)
def test_strings(backend, texts):
    assert compile_identity("string[N]", backend).run(texts)["y"].tolist() == ["é", "日本"]


@on_both_backends
def test_sequences_optionals_and_scalars(backend):
    result = compile_identity("seq(float[N])", backend).run([[1, 2], np.float64([3])])["y"]
    assert [item.tolist() for item in result] == [[1, 2], [3]]
    assert compile_identity("float", backend).run(2)["y"].shape == ()
    graph = parse_model("g (optional(float[1]) x) => (bool y) { y = OptionalHasElement(x) }")
    compiled = hal.compile(graph, backends=backend)
    assert [bool(compiled.run(x)["y"]) for x in ({}, {"x": None}, [1])] == [False, False, True]


@on_both_backends
@pytest.mark.parametrize("name", ["bfloat16", "float8_e4m3fn", "float8_e5m2", "int4", "uint4"])
def test_types_that_numpy_lacks(backend, name):
    kind, x = name.replace("_", ""), np.array([1, 2, 7]).astype(getattr(ml_dtypes, name))
    graph = parse_model(
        f"g ({kind}[3] x) => ({kind}[3, 1] y) {{ y = Unsqueeze(x, a) }}", a=np.int64([1])
    )
    result = hal.compile(graph, backends=[backend, "reference"]).run(x)["y"]
    assert (result.dtype, result.astype(int).tolist()) == (x.dtype, [[1], [2], [7]])


@on_both_backends
def test_control_flow_and_local_functions(backend):
    graph = parse_model(
        """g (float[1] x, int64 n) => (float[1] y) {
            step = local.Twice(x)
            y = Loop(n, "", x) <body = b (int64 i, bool c, float[1] v) => (bool d, float[1] u) {
                d = Identity(c)  u = Add(v, step) }>
        }
        <domain: "local", opset_import: ["": 21]> Twice (a) => (b) { b = Add(a, a) }""",
        domains=', "local": 1',
    )
    assert hal.compile(graph, backends=backend).run({"x": [2], "n": 3})["y"] == 14


@pytest.mark.parametrize("opset", [6, 7, 11, 13, 21, onnx.defs.onnx_opset_version()])
def test_opsets_from_6_up_run_on_cpu(opset):
    graph = parse_model(
        "g (float[2, 2, 2] x) => (float[2, 2, 2] y) { a = Add(x, x) y = Softmax(a) }", opset
    )
    exp = np.exp(2 * X.reshape(2, 2, 2))
    expected = exp / exp.sum((1, 2) if opset < 13 else -1, keepdims=True)
    result = hal.compile(graph, backends="cpu").run(X.reshape(2, 2, 2))["y"]
    np.testing.assert_allclose(result, expected, atol=1e-6)


def test_a_drivers_error_names_the_backend():
    graph = parse_model(
        "g (int64[1] i) => (float[1] y) { [pick] y = Gather(w, i) }", w=np.float32([1])
    )
    with pytest.raises(hal.BackendError, match=r"'cpu' failed while running pick.*out of"):
        hal.compile(graph).run([5])


@on_both_backends
def test_many_threads(backend):
    compiled = hal.compile(parse_model(CHAIN), backends=backend)
    inputs = [np.full((1 + i % 3, 4), -i / 50, np.float32) for i in range(200)]
    with ThreadPoolExecutor(8) as pool:
        for x, result in zip(inputs, pool.map(compiled.run, inputs), strict=True):
            np.testing.assert_allclose(result["y"], compute_chain(x), rtol=1e-5)


def test_close_frees_executors_and_files(register):
    fake = register(FakePlugin())
    with hal.compile(parse_model(CHAIN), backends="fake", cache=False) as compiled:
        directory = get_runner(compiled).engine.restore_builds()[0].directory.path
        assert (fake.executor_count, directory.exists()) == (1, True)
    compiled.close()
    assert (fake.executor_count, directory.exists()) == (0, False)
    with pytest.raises(hal.HalError, match="closed"):
        compiled.run(X)


def test_pickles_for_multiprocessing():
    compiled = hal.compile(parse_model(CHAIN), threads=1)
    assert get_runner(pickle.loads(pickle.dumps(compiled))).engine.request.options.threads == 1
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        (result,) = pool.map(compiled.run, [X])
    np.testing.assert_allclose(result["y"], compute_chain(X), rtol=1e-6)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.parametrize("cache", [True, False])
def test_a_forked_child_runs_and_exits(cache):
    code = f"""
import gc, os, sys, numpy as np, hal
x = np.load("examples/digits.npy")
compiled, idle = (hal.compile("examples/digits.onnx", threads=2, cache={cache}) for _ in "ab")
expected = compiled.run(x)["probabilities"]
bound = compiled.bind(x, out := np.zeros_like(expected))
if os.fork() == 0:
    bound()
    assert (compiled.run(x)["probabilities"] == expected).all() and (out == expected).all()
    compiled.close(); del compiled, idle; gc.collect()
    sys.exit(0)
assert os.wait()[1] == 0 and (compiled.run(x)["probabilities"] == expected).all()
"""
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True, timeout=120)


def test_constants_deep_in_subgraphs():
    graph = parse_model(
        """g (float[1] x, bool a, bool b) => (float[1] y) { y = If(a) <
            then_branch = t () => (float[1] p) { p = Constant<value = float[1] {3.0}>() },
            else_branch = e () => (float[1] q) { q = If(b) <
                then_branch = et () => (float[1] r) { r = Constant<value = float[1] {4.0}>() },
                else_branch = ee () => (float[1] s) { k = Constant<value_float = 2.0>() s = Mul(x, k) }> }> }"""
    )
    compiled = hal.compile(graph, backends="cpu")
    results = [compiled.run({"x": [5], "a": a, "b": b})["y"] for a, b in ((1, 0), (0, 1), (0, 0))]
    assert results == [3, 4, 10]


def test_a_plugins_scalar_becomes_an_array(register, monkeypatch):
    monkeypatch.setattr("tests.fakes._Executor.run", lambda _, inputs: [inputs[0].sum()])
    register(FakePlugin())
    graph = parse_model("g (float[2] x) => (float y) { y = ReduceSum<keepdims = 0>(x) }")
    result = hal.compile(graph, backends="fake").run([1, 2])["y"]
    assert (type(result), result) == (np.ndarray, 3)


@pytest.mark.parametrize("keyword", ["outputs", "hints"])
def test_a_keyword_of_the_wrong_type_raises_hal_error(keyword):
    with pytest.raises(hal.HalError, match="3"):
        hal.compile(parse_model(CHAIN)).run(X, **{keyword: 3})


def test_outputs_have_the_sizes_that_follow_from_the_shapes_option():
    compiled = hal.compile(DIGITS, shapes={"image": (3, 1, 8, 8)})
    with hal.get_backend("cpu").create_tensor(compiled.outputs[0]) as result:
        compiled.bind(np.zeros((3, 1, 8, 8), np.float32), result)()
        np.testing.assert_allclose(result.numpy().sum(axis=1), [1, 1, 1], rtol=1e-5)


def test_the_public_members_are_exactly_the_documented_ones():
    docs = "".join(page.read_text() for page in (ROOT / "docs").glob("*.md"))
    mentions = re.findall(r"\bcompiled\.(?!py\b)(\w+)(?:` and `\.(\w+))?", docs)
    documented = {name for names in mentions for name in names if name}
    with hal.compile(parse_model(CHAIN)) as compiled:
        assert {name for name in dir(compiled) if not name.startswith("_")} == documented
