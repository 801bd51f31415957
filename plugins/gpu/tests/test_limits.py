"""Work that exceeds a limit is split, or declined with the limit and the size."""

import numpy as np
import pytest

import hal
from tests.fakes import CHAIN, parse_model
from tests.networks import NetworkBuilder


def test_a_tensor_past_the_binding_limit_is_declined(gpu, compile_on_gpu):
    count = gpu.target.tensor_bytes // 4 + 8
    message = f"{4 * count:,} bytes .* limit of {gpu.target.tensor_bytes:,}"
    with pytest.raises(hal.UnsupportedError, match=message):
        compile_on_gpu(parse_model(f"g (float[{count}] x) => (float[{count}] y) {{ y = Relu(x) }}"))


def test_weights_and_tables_past_the_binding_limit_are_split(
    assert_matches_cpu, override_target, get_executor, rng
):
    override_target(binding_bytes=4096)
    text = "g (int64[6] i) => (float[6, 20] y) { a = Gather(table, i)  y = MatMul(a, w) }"
    table, w = (rng.standard_normal(shape, np.float32) for shape in ((41, 70), (70, 20)))
    indices = np.array([0, 13, 14, 27, 40, -1])
    compiled = assert_matches_cpu(parse_model(text, table=table, w=w), indices)
    assert max(buffer.size for buffer in get_executor(compiled, indices)._loaded.buffers) <= 4096


def test_a_dispatch_past_its_limit_is_split(assert_matches_cpu, override_target, get_executor, rng):
    override_target(workgroups=11)
    net = NetworkBuilder()
    net.add("Softmax", net.add_linear(net.add("Neg", "x"), 5, 6))
    x = rng.standard_normal((1001, 5), np.float32)
    executor = get_executor(assert_matches_cpu(net.build_model(x.shape), x), x)
    assert all(dispatch.workgroups > 11 for dispatch in executor._program.dispatches)
    assert all(launch.workgroups <= 11 for launch in executor._loaded._batches[0])


@pytest.mark.slow
def test_more_elements_than_one_dispatch_dimension_holds(assert_matches_cpu, rng):
    assert_matches_cpu(parse_model(CHAIN), rng.standard_normal((65_536 * 17, 4), np.float32))


def test_no_sum_is_truncated_by_the_loop_cap(compile_on_gpu):
    text = """g (float[1, 300000] x, float[300000, 1] w) => (float[1, 1] dot, float[1, 1] sum) {
        dot = MatMul(x, w)  sum = ReduceSum(x)
    }"""
    x = np.ones((1, 300_000), np.float32)
    results = compile_on_gpu(parse_model(text)).run({"x": x, "w": x.T})
    assert [result.item() for result in results.values()] == [300_000] * 2


@pytest.mark.parametrize(
    ("node", "shape", "divisor"),
    [
        ("y = MatMul(x, ones)", (1, 200_000), 1),
        ("y = CumSum(x, axis)", (1, 50_000), 1),
        ("y = AveragePool<kernel_shape = [40000], pads = [0, 1]>(x)", (1, 1, 40_000), 40_000),
    ],
)
def test_long_sums_of_equal_terms_stay_accurate(compile_on_gpu, node, shape, divisor):
    sizes = ", ".join(map(str, shape))
    text = f"g (float[{sizes}] x) => (float[{', '.join('?' * len(shape))}] y) {{ {node} }}"
    x, ones = np.full(shape, 0.3, np.float32), np.ones((shape[-1], 1), np.float32)
    y = compile_on_gpu(parse_model(text, ones=ones, axis=1), tiling="direct-1x4-1x64").run(x)["y"]
    np.testing.assert_allclose(y.max(), x.sum(dtype=float) / divisor, rtol=1e-4)


def test_a_scan_past_the_loop_cap_is_declined(compile_on_gpu):
    with pytest.raises(hal.UnsupportedError, match="70,000 times, past the limit of 60,000"):
        compile_on_gpu(
            parse_model("g (float[70000] x) => (float[70000] y) { y = CumSum(x, a) }", a=0)
        )


def test_int64_is_exact_or_declined(gpu, compile_on_gpu, override_target):
    text = "g (int64[3] x) => (int64[3] y) { a = Mul(x, three)  b = Add(a, x)  y = Max(b, low) }"
    graph, x = parse_model(text, three=3, low=-(2**63)), np.array([2**60 + 1, -(2**53) - 1, 7])
    if "shader-int64" in gpu.target.features:
        np.testing.assert_array_equal(compile_on_gpu(graph).run(x)["y"], 4 * x)
    override_target(features=frozenset())
    with pytest.raises(hal.UnsupportedError, match="Max of int64 needs the feature shader-int64"):
        compile_on_gpu(graph)


def test_a_tensor_that_cannot_be_created_is_refused(gpu):
    with pytest.raises(hal.InputError, match=f"limit of {gpu.target.buffer_bytes:,}"):
        gpu.create_tensor(hal.TensorDesc(dtype="float32", shape=(2**45,)))
    with pytest.raises(hal.InputError, match="no float64"):
        gpu.create_tensor(hal.TensorDesc(dtype="float64", shape=(1,)))
