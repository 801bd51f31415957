"""Operators at sizes and in forms that the conformance kit does not reach."""

import numpy as np
import pytest

import hal
from tests.fakes import parse_model


@pytest.mark.parametrize(("k", "largest"), [(1, 1), (30, 0)])
def test_top_k_over_several_rounds_keeps_ties_in_order(compile_on_gpu, rng, k, largest):
    text = f"""g (float[1003, 2] x) => (float[K, 2] values, int64[K, 2] indices) {{
        values, indices = TopK<axis = 0, largest = {largest}>(x, k)
    }}"""
    x = rng.integers(-40, 40, (1003, 2)).astype(np.float32)
    x[[5, 900], 1] = -np.inf, np.inf
    results = compile_on_gpu(parse_model(text, k=[k])).run(x)
    indices = np.argsort(-x if largest else x, axis=0, kind="stable")[:k]
    np.testing.assert_array_equal(results["indices"], indices)
    np.testing.assert_array_equal(results["values"], np.take_along_axis(x, indices, 0))


@pytest.mark.parametrize("corners", [0, 1])
def test_grid_sample_far_outside_the_image(assert_matches_cpu, rng, corners):
    paddings = ("zeros", "border", "reflection")
    nodes = " ".join(
        f'{p} = GridSample<padding_mode = "{p}", align_corners = {corners}>(x, grid)'
        for p in paddings
    )
    outputs = ", ".join(f"float[2, 3, 9, 8] {p}" for p in paddings)
    text = f"g (float[2, 3, 5, 7] x, float[2, 9, 8, 2] grid) => ({outputs}) {{ {nodes} }}"
    x, grid = (rng.standard_normal(shape, np.float32) for shape in ((2, 3, 5, 7), (2, 9, 8, 2)))
    assert_matches_cpu(parse_model(text), {"x": x, "grid": 2 * grid})


def test_stft_of_speech_frames(compile_on_gpu, rng):
    text = "g (float[2, 1000, 1] x) => (float[2, 4, 201, 2] y) { y = STFT(x, step, window) }"
    x, window = rng.standard_normal((2, 1000, 1), np.float32), np.float32(np.hanning(400))
    frames = np.lib.stride_tricks.sliding_window_view(x[..., 0], 400, axis=1)[:, ::160]
    y = compile_on_gpu(parse_model(text, step=160, window=window), tiling="direct-4x4-8x8").run(x)[
        "y"
    ]
    np.testing.assert_allclose(y[..., 0] + 1j * y[..., 1], np.fft.rfft(frames * window), atol=1e-4)


def test_a_cache_of_fixed_size_is_written_in_place_and_within_bounds(compile_on_gpu):
    text = """g (float[2, 4, 1] past, float[2, 2, 1] new, int64[2] at) => (float[2, 4, 1] y) {
        y = TensorScatter(past, new, at)
    }"""
    compiled = compile_on_gpu(parse_model(text, opset=24))
    inputs = {"past": np.zeros((2, 4, 1), "f"), "new": np.float32([[[1], [2]], [[3], [4]]])}
    y = compiled.run(inputs | {"at": np.array([0, 2])})["y"]
    assert y[..., 0].tolist() == [[1, 2, 0, 0], [0, 0, 3, 4]]
    with pytest.raises(hal.InputError, match=r"within 0\.\.2"):
        compiled.run(inputs | {"at": np.array([0, 3])})


def test_the_steps_of_an_rnn_share_their_shaders(assert_matches_cpu, get_executor, rng):
    text = "g (float[T, 1, 3] x) => (float[T, 1, 1, 4] y) { y = LSTM<hidden_size = 4>(x, w, r) }"
    w, r = (rng.standard_normal((1, 16, n), np.float32) for n in (3, 4))
    x = rng.standard_normal((30, 1, 3), np.float32)
    assert (
        len(get_executor(assert_matches_cpu(parse_model(text, w=w, r=r), x), x)._program.shaders)
        < 15
    )


def test_a_scan_runs_backwards_along_any_axis_and_sees_outer_values(assert_matches_cpu, rng):
    text = """g (float[2] first, float[2, 5] x) => (float[2] last, float[2, 5] y) {
        gain = Abs(first)
        last, y = Scan<
            num_scan_inputs = 1, scan_input_axes = [1], scan_input_directions = [1],
            scan_output_axes = [-1], scan_output_directions = [1],
            body = b (float[2] state, float[2] item) => (float[2] next, float[2] out) {
                half = Constant<value_float = 0.5>()
                scaled = Mul(state, half)  next = Add(scaled, item)  out = Mul(next, gain)
            }
        >(first, x)
    }"""
    first, x = (rng.standard_normal(shape, np.float32) for shape in (2, (2, 5)))
    assert_matches_cpu(parse_model(text), {"first": first, "x": x})
