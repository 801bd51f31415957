"""One compiled program runs every shape of a model."""

import numpy as np
import pytest

import hal
from hal_gpu.compiler import tuning
from hal_gpu.runtime.gpu import Gpu
from hal_gpu.runtime.loaded import LoadedProgram
from hal_gpu.tilings import TILINGS
from tests.fakes import CHAIN, compute_chain, parse_model

ATTENTION = """g (float[T, 8] x, float[P, 8] past) => (float[T, 8] y, float[?, 8] keys) {
    q = MatMul(x, w)  keys = Concat<axis = 0>(past, q)  t = Transpose(keys)
    scores = MatMul(q, t)  p = Softmax(scores)  y = MatMul(p, keys)
}"""
CNN = """g (float[N, 3, H, W] x) => (float[N, 4, 1, 1] y) {
    a = Conv<strides = [2, 2], auto_pad = "SAME_UPPER">(x, w)  b = Relu(a)
    c = MaxPool<kernel_shape = [2, 2]>(b)  y = GlobalAveragePool(c)
}"""


@pytest.fixture
def record_calls(monkeypatch):
    """Returns a list that receives the arguments of each call of a method."""

    def record(owner, name):
        calls, method = [], getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args: calls.append(args) or method(*args))
        return calls

    return record


@pytest.mark.parametrize(
    ("text", "weight_shape", "input_shapes"),
    [
        (
            ATTENTION,
            (8, 8),
            [[(t, 8), (p, 8)] for t, p in ((5, 0), (1, 5), (1, 6), (40, 131), (2, 0))],
        ),
        (CNN, (4, 3, 3, 3), [[(1, 3, 8, 9)], [(2, 3, 131, 140)], [(3, 3, 5, 4)]]),
    ],
    ids=["decoder", "cnn"],
)
def test_new_shapes_compile_no_shader(
    compile_on_gpu, record_calls, rng, text, weight_shape, input_shapes
):
    model = parse_model(text, w=rng.standard_normal(weight_shape, np.float32) / 4)
    compiled, pipeline_requests = compile_on_gpu(model, tiling="direct-4x4-8x8"), None
    cpu = hal.compile(model, backends=["cpu"], cache=False)
    for shapes in input_shapes:
        inputs = {
            desc.name: rng.standard_normal(shape, np.float32)
            for desc, shape in zip(cpu.inputs, shapes, strict=True)
        }
        actual = compiled.run(inputs)
        for name, expected in cpu.run(inputs).items():
            np.testing.assert_allclose(actual[name], expected, atol=1e-5, strict=True)
        if pipeline_requests is None:
            pipeline_requests = record_calls(Gpu, "get_pipeline")
    assert not pipeline_requests


def test_buffers_grow_geometrically_and_a_repeated_shape_writes_no_uniforms(
    compile_on_gpu, record_calls
):
    compiled, x = compile_on_gpu(parse_model(CHAIN)), np.ones((400, 4), np.float32)
    compiled.run(x[:200])
    allocations, updates = (
        record_calls(Gpu, "create_buffer"),
        record_calls(LoadedProgram, "set_dimensions"),
    )
    row_counts = [*range(201, 400, 9), 7]
    for row_count in row_counts:
        for _ in range(2):
            actual = compiled.run(x[:row_count])["y"]
            np.testing.assert_allclose(actual, compute_chain(x[:row_count]), rtol=1e-6)
    assert len(updates) == len(row_counts)
    assert len(allocations) == 2 * 3  # the input, the output and the staging buffer grow twice


def test_the_row_count_selects_a_precompiled_tiling(gpu, compile_on_gpu, record_calls, monkeypatch):
    def measure(gpu, tilings, shape):
        fastest = "direct-1x4-1x64" if shape[0] == 1 else "direct-4x4-8x8"
        return dict.fromkeys(TILINGS, 1.0) | {fastest: 0.001}

    monkeypatch.setattr(tuning, "measure_tilings", measure)
    monkeypatch.setattr(gpu.open(), "timings", {})
    text = "g (float[N, 1024] x) => (float[N, 1024] y) { y = MatMul(x, w) }"
    compiled = compile_on_gpu(parse_model(text, w=np.ones((1024, 1024), np.float32)))
    compiled.run(np.ones((1, 1024), np.float32))
    pipeline_requests = record_calls(Gpu, "get_pipeline")
    for row_count, tiling in (
        (7, "direct-1x4-1x64"),
        (8, "direct-4x4-8x8"),
        (33, "direct-4x4-8x8"),
    ):
        x = np.full((row_count, 1024), row_count, np.float32)
        np.testing.assert_array_equal(compiled.run(x)["y"], 1024 * x)
        (node,) = compiled.profile(x).partitions[0].nodes
        assert node.type == f"matmul {tiling}"
    assert not pipeline_requests


def test_a_shape_past_a_run_time_limit_is_split_or_declined(compile_on_gpu, override_target):
    override_target(binding_bytes=2**20, workgroups=11)
    text = "g (float[N, K] x) => (float[N, N] y) { t = Transpose(x)  y = MatMul(x, t) }"
    compiled = compile_on_gpu(parse_model(text), tiling="direct-4x4-8x8")
    for shape in ((2, 3), (200, 3), (1, 260_000), (2, 0), (0, 2), (3, 2)):
        x = np.ones(shape, np.float32)
        np.testing.assert_array_equal(compiled.run(x)["y"], x @ x.T, strict=True)
    with pytest.raises(hal.UnsupportedError, match=r"1,440,000 bytes .* limit of 1,048,576"):
        compiled.run(np.ones((600, 1), np.float32))


def test_a_bound_call_works_after_other_shapes_have_grown_the_buffers(gpu, compile_on_gpu, rng):
    compiled, x = compile_on_gpu(parse_model(CHAIN)), rng.standard_normal((99, 4), np.float32)
    source, result = (
        gpu.create_tensor(hal.TensorDesc(dtype="float32", shape=(3, 4))) for _ in "xy"
    )
    source.write(x[:3])
    call = compiled.bind(source, result)
    compiled.run(x)
    call()
    np.testing.assert_allclose(result.numpy(), compute_chain(x[:3]), rtol=1e-6)
    np.testing.assert_allclose(np.asarray(compiled.run(source)["y"]), result.numpy())


def test_shape_arithmetic_needs_no_int64_feature(assert_matches_cpu, override_target, rng):
    override_target(features=frozenset())
    text = """g (float[N, M] x, float[N, M] like) => (float[N, M] y, int64[N] positions) {
        shape = Shape(like)  y = Resize(x, , , shape)
        count = Gather(shape, zero)  positions = Range(zero, count, one)
    }"""
    x = rng.standard_normal((5, 3), np.float32)
    assert_matches_cpu(parse_model(text, zero=0, one=1), {"x": x, "like": x})
