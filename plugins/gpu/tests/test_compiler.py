import numpy as np
import pytest

import hal
from hal_gpu.compiler import tuning
from hal_gpu.tilings import TILINGS
from tests.fakes import parse_model
from tests.networks import NetworkBuilder


@pytest.fixture
def compile_program(assert_matches_cpu, get_executor, rng):
    """Checks a network against cpu, and returns its program."""

    def check(net, shape, **settings):
        x = rng.standard_normal(shape, np.float32)
        return get_executor(assert_matches_cpu(net.build_model(shape), x, **settings), x)._program

    return check


def test_an_epilogue_a_transpose_and_a_concat_join_the_convolution(compile_program):
    net = NetworkBuilder()
    y = net.add_conv("x", 4, 4)
    y = net.add("Add", net.add("Mul", y, net.add("Sigmoid", y)), "x")
    net.add("Concat", y, net.add("Relu", y), axis=1)
    program = compile_program(net, (1, 4, 5, 5))
    assert [len(dispatch.writes) for dispatch in program.dispatches] == [1, 1]
    assert len(program.dispatches[0].nodes) == len(net.nodes)


def test_reshapes_transposes_and_slices_are_free(compile_program):
    net = NetworkBuilder()
    x = net.add("Transpose", net.add("Reshape", "x", [4, 2, 6]), perm=[2, 0, 1])
    x = net.add("Slice", x, [5], [0], [0], [-2])
    net.add("MatMul", net.add("Unsqueeze", x, [0]), net.create_weights(2, 3))
    assert len(compile_program(net, (8, 6)).dispatches) == 1


def test_buffers_are_reused_after_their_last_read(compile_program):
    net, x = NetworkBuilder(), "x"
    for _ in range(8):
        x = net.add("Tanh", net.add_linear(x, 8, 8))
    program = compile_program(net, (2, 8))
    assert (
        sum(not slot.digest for slot in program.slots) == 4
    )  # input, output and two alternating buffers
    assert len(program.shaders) == 1


def test_layers_that_differ_only_in_their_scales_share_a_shader(compile_program):
    net, x = NetworkBuilder(), "x"
    for scale in (0.3, 0.7, -1.1):
        x = net.add("Mul", net.add_linear(x, 8, 8), scale)
    assert len(compile_program(net, (2, 8)).shaders) == 1


def test_fusion_keeps_to_the_number_of_bindings(compile_program, override_target):
    override_target(bindings=8)
    net = NetworkBuilder()
    net.add("Sum", "x", *(net.create_weights(5) for _ in range(20)))
    dispatches = compile_program(net, (5,)).dispatches
    assert max(len(dispatch.reads + dispatch.writes) for dispatch in dispatches) <= 8
    assert len(dispatches) < 8


def test_other_batch_sizes_share_shaders_and_weights(compile_on_gpu, get_executor):
    text = "g (float[N, 8] x) => (float[N, 8] y) { a = MatMul(x, w)  b = Relu(a)  y = Softmax(b) }"
    models = {n: parse_model(text.replace("N", str(n)), w=np.eye(8, dtype="f")) for n in (3, 50)}
    compiled = {n: compile_on_gpu(model, tiling="direct-4x4-8x8") for n, model in models.items()}
    first, second = (get_executor(compiled[n], np.ones((n, 8), np.float32)) for n in compiled)
    assert first._program.shaders == second._program.shaders
    shared = [buffer for buffer in first._loaded.buffers if buffer in second._loaded.buffers]
    assert len(shared) == 1


def test_tilings_are_measured_once_and_the_fastest_is_used(
    gpu, compile_on_gpu, cache_dir, monkeypatch
):
    calls, fastest = [], "direct-8x8-8x8"

    def measure(*arguments):
        calls.append(arguments)
        return dict.fromkeys(TILINGS, 1.0) | {fastest: 0.1}

    monkeypatch.setattr(tuning, "measure_tilings", measure)
    for depth in (128, 132):
        monkeypatch.setattr(gpu.open(), "timings", {})  # as in a new process
        net = NetworkBuilder()
        net.add_linear("x", depth, 128)
        profile = compile_on_gpu(net.build_model([128, depth]), cache=True).profile(
            np.ones((128, depth), "f")
        )
        assert profile.partitions[0].nodes[0].type == f"matmul {fastest}"
    assert len(calls) == 1


@pytest.mark.slow
def test_the_measurement_times_every_tiling(gpu):
    seconds = tuning.measure_tilings(gpu.open(), TILINGS.values(), (64, 64, 64))
    assert list(seconds) == list(TILINGS) and min(seconds.values()) > 0


def test_an_unknown_tiling_is_an_error(compile_on_gpu):
    with pytest.raises(hal.OptionError, match="direct-4x4-8x8"):
        compile_on_gpu(parse_model("g (float[1] x) => (float[1] y) { y = Relu(x) }"), tiling="best")


def test_fp16_halves_the_weights_and_sums_in_float32(gpu, compile_on_gpu, get_executor):
    if not gpu.device.capabilities.fp16:
        pytest.skip("the adapter has no float16")
    graph = parse_model(
        "g (float[1, 8192] x) => (float[1, 16] y) { y = MatMul(x, w) }",
        w=np.full((8192, 16), 1 + 2**-12, np.float32),
    )
    x = np.ones((1, 8192), np.float32)
    compiled = compile_on_gpu(graph, allow_fp16=True)
    assert set(compiled.run(x)["y"].flat) == {8192}  # a float16 sum would stop at 2048
    assert [*get_executor(compiled, x)._program.constants.values()] == [8192 * 16 * 2]
    assert set(compile_on_gpu(graph).run(x)["y"].flat) != {8192}


def test_fp16_skips_nodes_whose_constants_it_cannot_hold(gpu, assert_matches_cpu, rng):
    if not gpu.device.capabilities.fp16:
        pytest.skip("the adapter has no float16")
    net, x = NetworkBuilder(), "x"
    for scale in (1, 1e8, 1, 1e-9):
        x = net.add("MatMul", x, net.create_weights(8, 8, fan_in=8) * scale)
    x = rng.standard_normal((4, 8), np.float32)
    (note,) = assert_matches_cpu(net.build_model(x.shape), x, 5e-3, allow_fp16=True).plan.notes
    assert note.endswith("cannot hold: matmul1, matmul3")
