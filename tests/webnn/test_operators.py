"""Behavior that the conformance cases do not cover, compared with numpy reference code."""

import itertools
import math

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from hal.webnn.datatypes import ALL_TYPES, SIGNED_TYPES

INTEGERS = [name for name in ALL_TYPES if "int" in name]


def make_random_array(shape, dtype="float32", seed=0):
    """Return normally distributed floats, or integers that are uniform reduction the type's range."""
    rng = np.random.default_rng(seed)
    if "float" in dtype:
        return np.asarray(rng.standard_normal(shape), dtype)
    return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)


def scatter_copy(x, index, updates):
    result = x.copy()
    result[index] = updates
    return result


ROWS = np.array([[2], [-3]], np.int32)
ALL_TYPE_CASES = {
    "add": lambda x, y: ((x, y), {}, x + y),
    "sub": lambda x, y: ((x, y), {}, x - y),
    "mul": lambda x, y: ((x, y), {}, x * y),
    "max": lambda x, y: ((x, y), {}, np.maximum(x, y)),
    "min": lambda x, y: ((x, y), {}, np.minimum(x, y)),
    "equal": lambda x, y: ((x, x[:1]), {}, x == x[:1]),
    "not_equal": lambda x, y: ((x, x[:1]), {}, x != x[:1]),
    "greater": lambda x, y: ((x, y), {}, x > y),
    "lesser_or_equal": lambda x, y: ((x, y), {}, x <= y),
    "where": lambda x, y: (((x > y) * np.uint8(7), x, y), {}, np.maximum(x, y)),
    "clamp": lambda x, y: ((x,), {"min_value": 1}, np.maximum(x, 1)),
    "arg_max": lambda x, y: ((x, 1), {}, x.argmax(1)),
    "arg_min": lambda x, y: ((x, 0), {}, x.argmin(0)),
    "reduce_max": lambda x, y: ((x,), {"axes": [1]}, x.max(1)),
    "reduce_min": lambda x, y: ((x,), {}, x.min()),
    "pad": lambda x, y: (
        (x, [1, 0], [2, 0]),
        {"value": 3},
        np.pad(x, [(1, 2), (0, 0)], constant_values=3),
    ),
    "expand": lambda x, y: ((x, [2, *x.shape]), {}, np.stack([x, x])),
    "reverse": lambda x, y: ((x,), {}, x[::-1, ::-1]),
    "slice": lambda x, y: ((x, [1, 2], [2, 7]), {"strides": [1, 3]}, x[1:3, 2:9:3]),
    "tile": lambda x, y: ((x, [2, 1]), {}, np.tile(x, (2, 1))),
    "transpose": lambda x, y: ((x,), {}, x.T),
    "triangular": lambda x, y: ((x,), {"upper": False, "diagonal": 2}, np.tril(x, 2)),
    "gather_nd": lambda x, y: ((x, ROWS), {}, x[[2, 0]]),
    "scatter_nd": lambda x, y: ((x, ROWS, y[:2]), {}, scatter_copy(x, [2, 0], y[:2])),
}


@pytest.mark.parametrize("operator", ALL_TYPE_CASES)
def test_every_type_is_exact(run_operator, operator):
    for dtype in ALL_TYPES:
        args, options, expected = ALL_TYPE_CASES[operator](*make_random_array((2, 3, 37), dtype))
        assert_array_equal(run_operator(operator, *args, **options), expected, err_msg=dtype)


@pytest.mark.parametrize("dtype", INTEGERS)
def test_integer_arithmetic(run_operator, dtype):
    x = np.array([0, 1, 2, 3, 5, 11], dtype)
    assert_array_equal(run_operator("pow", x, np.array(2, dtype)), x * x)
    assert_array_equal(run_operator("div", x, np.array(2, dtype)), x // 2)
    full_range = make_random_array((4, 5), dtype)
    if full_range.itemsize > 1:
        assert_array_equal(
            run_operator("cumulative_sum", full_range, 1), full_range.cumsum(1, dtype=dtype)
        )
    for other in INTEGERS:
        assert_array_equal(run_operator("cast", full_range, other), full_range.astype(other))
    if dtype in SIGNED_TYPES:
        assert_array_equal(run_operator("div", -x, np.array(2, dtype)), -(x // 2))
        assert_array_equal(run_operator("relu", full_range), np.maximum(full_range, 0))
        assert_array_equal(run_operator("sign", full_range), np.sign(full_range))
        assert_array_equal(run_operator("prelu", x - 3, x), np.where(x > 3, x - 3, (x - 3) * x))


@pytest.mark.parametrize("dtype", ["int32", "uint32", "int64", "uint64"])
def test_integer_sums_are_exact(run_operator, dtype):
    large = np.iinfo(dtype).max - 10
    x = np.array([[large, 1, 2], [3, 4, 5]], dtype)
    assert_array_equal(run_operator("reduce_sum", x, axes=[1]), x.sum(1))
    assert_array_equal(run_operator("reduce_l1", x, axes=[0]), x.sum(0))
    assert_array_equal(run_operator("reduce_product", x[1]), 60)
    assert_array_equal(run_operator("reduce_sum_square", x[1]), 50)


@pytest.mark.parametrize(
    ("operator", "elementwise_function"),
    [
        ("l1", np.abs),
        ("l2", np.abs),
        ("log_sum", np.log),
        ("log_sum_exp", np.positive),
        ("mean", np.positive),
        ("sum_square", np.square),
    ],
)
def test_reducing_no_axes_is_elementwise(run_operator, operator, elementwise_function):
    x = np.float32([[-2, 0.5], [3, 100]])
    with np.errstate(invalid="ignore"):
        assert_allclose(
            run_operator(f"reduce_{operator}", x, axes=[]), elementwise_function(x), rtol=1e-6
        )


def test_clamp_keeps_infinity_and_casts_its_bounds(run_operator):
    x = np.float32([-np.inf, -1, np.inf, np.nan])
    assert_array_equal(run_operator("clamp", x, min_value=0), [0, 0, np.inf, np.nan])
    assert_array_equal(
        run_operator("clamp", np.uint8([0, 9, 255]), min_value=2.5, max_value=1e9), [2, 9, 255]
    )


def test_sigmoid_has_small_relative_error_near_zero(run_operator):
    x = np.float32([-np.inf, -1000, -80, -20, -5, 0, 30, np.inf])
    expected = np.exp(-np.logaddexp(0, -x.astype(float)))
    assert_allclose(run_operator("sigmoid", x), expected.astype(np.float32), rtol=1e-6)


def test_prelu_broadcasts_its_input_too(run_operator):
    x, slope = make_random_array((3, 1)), make_random_array((2, 1, 4))
    assert_allclose(run_operator("prelu", x, slope), np.where(x > 0, x, x * slope))


@pytest.mark.parametrize("dtype", ["int32", "uint32", "int64"])
def test_runtime_indices_are_clamped(run_operator, dtype):
    x, bounds = make_random_array((4, 3)), np.iinfo(dtype)
    indices = np.array([bounds.min, bounds.max, 1], dtype)
    assert_array_equal(run_operator("gather", x, indices), x[[0, 3, 1]])
    assert_array_equal(run_operator("gather_elements", x, indices[None]), [x[[0, 3, 1], range(3)]])
    assert_array_equal(run_operator("gather_nd", x, indices[[[1, 1], [0, 1]],]), x[[3, 0], [2, 2]])
    expected = scatter_copy(x, ([0, 3, 1], range(3)), 9)
    assert_array_equal(
        run_operator("scatter_elements", x, indices[None], np.full((1, 3), 9, "f")), expected
    )


def compute_reference_pool(x, kind, window, padding, strides, dilations, rounding):
    """Compute the specification's pooling, one window at a time. An empty window gives 0."""
    indices_by_axis = []
    for size, k, before, after, step, dilation in zip(
        x.shape[2:], window, padding[::2], padding[1::2], strides, dilations, strict=True
    ):
        count = getattr(math, rounding)((size + before + after - (k - 1) * dilation - 1) / step + 1)
        windows = ([n * step - before + j * dilation for j in range(k)] for n in range(count))
        indices_by_axis.append([[i for i in positions if 0 <= i < size] for positions in windows])
    result = np.zeros((*x.shape[:2], *map(len, indices_by_axis)), x.dtype)
    combine = {"average": np.mean, "l2": np.linalg.norm, "max": np.max}[kind]
    for (i, rows), (j, columns) in itertools.product(*map(enumerate, indices_by_axis)):
        if rows and columns:
            result[..., i, j] = combine(x[:, :, rows][..., columns], axis=(2, 3))
    return result


@pytest.mark.parametrize("kind", ["average", "l2", "max"])
def test_pooling_with_any_window(run_operator, kind):
    rng = np.random.default_rng(1)
    for _ in range(40):
        x = make_random_array(
            (1, 16, *rng.integers(5, 9, 2)), rng.choice(ALL_TYPES) if kind == "max" else "float32"
        )
        window, strides, dilations = (rng.integers(1, limit, 2).tolist() for limit in (4, 4, 3))
        padding, rounding = rng.integers(0, rng.choice([1, 2, 5]), 4), rng.choice(["floor", "ceil"])
        result = run_operator(
            f"{kind}_pool2d",
            x,
            window_dimensions=window,
            padding=padding.tolist(),
            strides=strides,
            dilations=dilations,
            output_shape_rounding=rounding,
        )
        expected = compute_reference_pool(x, kind, window, padding, strides, dilations, rounding)
        if kind == "max":
            assert_array_equal(result, expected)
        else:
            assert_allclose(result, expected, atol=1e-6)


@pytest.mark.parametrize("axes", [[2, 3], [1, 2], [3, 0]])
@pytest.mark.parametrize("sizes", [[4, 9], [12, 18], [1, 7]])
def test_resampling_along_any_axes(run_operator, axes, sizes):
    x = nearest = linear = make_random_array((6, 6, 6, 6))
    for axis, size in zip(axes, sizes, strict=True):
        coordinates = np.clip((np.arange(size) + 0.5) * 6 / size - 0.5, 0, 5)
        nearest = nearest.take(np.ceil(coordinates - 0.5).astype(int), axis)
        linear = np.apply_along_axis(
            lambda row, x=coordinates: np.interp(x, range(6), row), axis, linear
        )
    assert_array_equal(run_operator("resample2d", x, sizes=sizes, axes=axes), nearest)
    assert_allclose(
        run_operator("resample2d", x, sizes=sizes, axes=axes, mode="linear"), linear, atol=1e-5
    )


@pytest.mark.parametrize(("dtype", "start"), [("uint8", 246), ("int8", -128)])
def test_resampling_pixels(run_operator, dtype, start):
    x = np.array([[[[start, start + 9]]]], dtype)
    for mode, steps in (("linear", [0, 2, 7, 9]), ("nearest-neighbor", [0, 0, 9, 9])):
        result = run_operator("resample2d", x, scales=[1, 2], mode=mode)
        assert_array_equal(result.ravel(), np.add(steps, start))


def test_scales_round_down(builder):
    x = builder.input("x", [1, 1, 10, 5])
    assert builder.resample2d(x, scales=[0.7, 0.5]).shape == (1, 1, 6, 2)  # float32(0.7) < 0.7
    with pytest.raises(TypeError, match="must be positive"):
        builder.resample2d(x, scales=[0, 1], sizes=[2, 2])


@pytest.mark.parametrize("axes", [[], [0], [2, 0], [1, 2]])
def test_layer_normalization_over_any_axes(run_operator, axes):
    x = make_random_array((2, 3, 4))
    scale, bias = (
        make_random_array([x.shape[axis] for axis in axes], seed=seed) for seed in (1, 2)
    )
    reduction = {"axis": tuple(axes), "keepdims": True}
    normalized = (x - x.mean(**reduction)) / np.sqrt(x.var(**reduction) + 1e-5)
    last = range(-len(axes), 0)
    expected = np.moveaxis(np.moveaxis(normalized, axes, last) * scale + bias, last, axes)
    assert_allclose(
        run_operator("layer_normalization", x, scale=scale, bias=bias, axes=axes),
        expected,
        atol=1e-5,
    )


@pytest.mark.parametrize("integer_type", ["int8", "uint8", "int32", "uint32"])
@pytest.mark.parametrize("blocks", [(1, 1), (1, 6), (4, 6), (2, 3), (1, 2)])
def test_quantization_in_blocks_saturates(run_operator, integer_type, blocks):
    x = make_random_array((4, 6)) * 40
    x[0, :4] = 1e30, -1e30, 2.5, 3.5
    scale = np.float32(2.0 ** (make_random_array(blocks, "uint8") % 3)) / 2
    zero = make_random_array(blocks, integer_type, seed=1)
    scales, zeros = (
        np.kron(p.astype(float), np.ones(np.array(x.shape) // blocks)) for p in (scale, zero)
    )
    expected = np.clip(
        np.rint(x / scales) + zeros, np.iinfo(integer_type).min, np.iinfo(integer_type).max
    )
    assert_array_equal(run_operator("quantize_linear", x, scale, zero), expected)
    dequantized = run_operator("dequantize_linear", expected.astype(integer_type), scale, zero)
    assert_array_equal(dequantized, np.float32((expected - zeros) * scales))


def compute_sigmoid(x):
    return 1 / (1 + np.exp(-x))


def split_gates(values, layout):
    return dict(zip(layout, np.split(values, len(layout), -1), strict=True))


def compute_gru_step(x, states, w, r, b, rb, layout, reset_after):
    (h,) = states
    from_input, from_hidden = split_gates(x @ w.T + b, layout), split_gates(h @ r.T + rb, layout)
    z, reset = (compute_sigmoid(from_input[name] + from_hidden[name]) for name in "zr")
    recurrent_term = (
        reset * from_hidden["n"]
        if reset_after
        else split_gates((reset * h) @ r.T + rb, layout)["n"]
    )
    return [z * h + (1 - z) * np.tanh(from_input["n"] + recurrent_term)]


def compute_lstm_step(x, states, w, r, b, rb, layout, peephole_weight=None):
    h, c = states
    sums = split_gates(x @ w.T + b + h @ r.T + rb, layout)
    peepholes = split_gates(np.zeros(3) if peephole_weight is None else peephole_weight, "iof")
    i, o, f = (compute_sigmoid(sums[name] + peepholes[name] * c) for name in "iof")
    c = f * c + i * np.tanh(sums["g"])
    return [o * np.tanh(c), c]


@pytest.mark.parametrize("direction", ["forward", "backward", "both"])
@pytest.mark.parametrize(
    ("kind", "layout", "extra"),
    [
        ("gru", "zrn", {"reset_after": False}),
        ("gru", "rzn", {"reset_after": True}),
        ("lstm", "ifgo", {}),
        ("lstm", "ifgo", {"peephole_weight": ...}),
        ("lstm", "iofg", {"peephole_weight": ...}),
    ],
)
def test_recurrent_layers_and_cells(run_operator, kind, layout, extra, direction):
    time_strides = {"forward": [1], "backward": [-1], "both": [1, -1]}[direction]
    rows, step = len(layout) * 3, {"gru": compute_gru_step, "lstm": compute_lstm_step}[kind]
    shapes = [(rows, 5), (rows, 3), (rows,), (rows,), (9,), (2, 3), (2, 3)]
    w, r, b, rb, p, *initial_states = (
        make_random_array((len(time_strides), *s), seed=n) for n, s in enumerate(shapes)
    )
    x, initial_states = make_random_array((4, 2, 5), seed=9), initial_states[: len(layout) - 2]
    final_states, sequence = [], np.zeros((4, len(time_strides), 2, 3))
    for d, time_stride in enumerate(time_strides):
        states = [state[d] for state in initial_states]
        step_options = {key: p[d] if value is ... else value for key, value in extra.items()}
        for t in range(4)[::time_stride]:
            previous_states, states = (
                states,
                step(x[t], states, w[d], r[d], b[d], rb[d], layout, **step_options),
            )
            sequence[t, d] = states[0]
        final_states.append(states)
    previous_states = [np.float32(state) for state in previous_states]
    options = {"bias": b[d], "recurrent_bias": rb[d], "layout": layout}
    cell = run_operator(
        f"{kind}_cell", x[t], w[d], r[d], *previous_states, 3, **options, **step_options
    )
    assert_allclose(np.reshape(cell, (-1, 2, 3)), states, atol=1e-5)

    options = {"bias": b, "recurrent_bias": rb, "layout": layout, "direction": direction}
    options |= dict(
        zip(("initial_hidden_state", "initial_cell_state"), initial_states, strict=False)
    )
    options |= {key: p if value is ... else value for key, value in extra.items()}
    *actual_states, actual_sequence = run_operator(
        kind, x, w, r, 4, 3, return_sequence=True, **options
    )
    assert_allclose(actual_states, np.swapaxes(final_states, 0, 1), atol=1e-5)
    assert_allclose(actual_sequence, sequence, atol=1e-5)


@pytest.mark.parametrize(
    ("operator", "args"),
    [("expand", [[]]), ("pad", [[], []]), ("reverse", []), ("slice", [[], []]), ("tile", [[]])],
)
def test_data_movement_operators_return_a_scalar_unchanged(run_operator, operator, args):
    assert run_operator(operator, np.array(3, np.int8), *args) == 3
