"""Products and lookups on weights that stay in 2, 4 or 8 bits."""

import ml_dtypes
import numpy as np
import pytest

from tests.fakes import parse_model


def quantize_randomly(rng, shape, dtype, block_shape):
    """Return the inputs of DequantizeLinear, with one parameter a block, and its result."""
    limits = ml_dtypes.iinfo(dtype)
    counts = [-(-size // block) for size, block in zip(shape, block_shape, strict=True)]
    levels, zeros = (rng.integers(limits.min, limits.max + 1, size) for size in (shape, counts))
    scales = rng.uniform(0.5, 2, counts).astype(np.float32)
    blocks = np.ix_(*(np.arange(n) // block for n, block in zip(shape, block_shape, strict=True)))
    operands = {"w": levels.astype(dtype), "scale": scales, "zero": zeros.astype(dtype)}
    return operands, (levels - zeros[blocks]) * scales[blocks].astype(float)


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-5 * np.abs(expected).max())


@pytest.fixture
def run_on_gpu(compile_on_gpu):
    """Returns the output y, and the bytes of weights on the device."""

    def run(body, x, weights, **hints):
        x_type = "float" if x.dtype.kind == "f" else "int64"
        text = f"model ({x_type}{list(x.shape)} x) => (float[?, ?] y) {{ {body} }}"
        compiled = compile_on_gpu(parse_model(text, 25, **weights), **hints)
        (counters,) = (partition.counters for partition in compiled.profile(x).partitions)
        return compiled.run(x)["y"], counters["weight_bytes"]

    return run


BLOCKED = "d = DequantizeLinear<axis={}, block_size={}>(w, scale, zero) "


@pytest.mark.parametrize(
    "tiling", ["direct-1x4-1x64", "direct-4x16-8x1", "shared-4x4-16x16", "split-1x4-1x4x32"]
)
def test_tilings_handle_partial_words_blocks_and_panels(run_on_gpu, rng, tiling):
    weights, matrix = quantize_randomly(rng, (301, 37), ml_dtypes.int4, (32, 1))
    x = rng.standard_normal((5, 301), np.float32)
    y, weight_bytes = run_on_gpu(
        BLOCKED.format(0, 32) + "y = MatMul(x, d)", x, weights, tiling=tiling
    )
    assert_close(y, x @ matrix)
    assert weight_bytes < matrix.size


@pytest.mark.parametrize("dtype", [ml_dtypes.uint2, ml_dtypes.uint4, np.int8, np.uint8])
def test_transposed_blocks_take_about_their_size_in_the_file(run_on_gpu, rng, dtype):
    weights, matrix = quantize_randomly(rng, (64, 256), dtype, (1, 32))
    x = rng.standard_normal((1, 256), np.float32)
    y, weight_bytes = run_on_gpu(BLOCKED.format(1, 32) + "y = Gemm<transB=1>(x, d)", x, weights)
    assert_close(y, x @ matrix.T)
    integer_bytes = (matrix.size + weights["zero"].size) * ml_dtypes.iinfo(dtype).bits // 8
    assert weight_bytes <= 1.2 * (integer_bytes + weights["scale"].nbytes)


@pytest.mark.parametrize(
    ("attributes", "block_shape", "parameter_shape", "is_packed"),
    [
        ("", (70, 32), (), True),
        ("<axis=1>", (70, 1), (32,), True),
        ("<axis=0>", (1, 32), (70,), False),
        ("<axis=0, block_size=6>", (6, 1), (12, 32), False),
        ("<axis=1, block_size=16>", (1, 16), (70, 2), False),
    ],
)
def test_granularities(run_on_gpu, rng, attributes, block_shape, parameter_shape, is_packed):
    weights, matrix = quantize_randomly(rng, (70, 32), np.int8, block_shape)
    weights |= {name: weights[name].reshape(parameter_shape) for name in ("scale", "zero")}
    x = rng.standard_normal((3, 70), np.float32)
    body = f"d = DequantizeLinear{attributes}(w, scale, zero)  y = MatMul(x, d)"
    y, weight_bytes = run_on_gpu(body, x, weights)
    assert_close(y, x @ matrix)
    assert (weight_bytes < 2 * matrix.size) == is_packed


@pytest.mark.parametrize("start", [0, 8, 16])
def test_a_slice_of_the_depth(run_on_gpu, rng, start):
    weights, matrix = quantize_randomly(rng, (64, 16), np.uint8, (16, 1))
    weights |= {"start": [start], "end": [start + 40]}
    x = rng.standard_normal((2, 40), np.float32)
    body = BLOCKED.format(0, 16) + "s = Slice(d, start, end)  y = MatMul(x, s)"
    assert_close(run_on_gpu(body, x, weights)[0], x @ matrix[start : start + 40])


def test_the_parts_of_a_deep_product_stay_packed(run_on_gpu, rng):
    weights, matrix = quantize_randomly(rng, (8300, 16), ml_dtypes.int4, (64, 1))
    x = rng.standard_normal((1, 8300), np.float32)
    y, weight_bytes = run_on_gpu(BLOCKED.format(0, 64) + "y = MatMul(x, d)", x, weights)
    assert_close(y, x @ matrix)
    assert weight_bytes < 0.7 * matrix.size


def test_a_lookup_and_a_product_share_one_packed_table(run_on_gpu, rng):
    weights, table = quantize_randomly(rng, (61, 64), ml_dtypes.uint4, (1, 32))
    indices = np.array([60, 0, -2, 17])
    body = BLOCKED.format(1, 32) + "rows = Gather(d, x)  y = Gemm<transB=1>(rows, d)"
    y, weight_bytes = run_on_gpu(body, indices, weights)
    assert_close(y, table[indices] @ table.T)
    assert weight_bytes < 0.8 * table.size


@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
def test_a_table_of_bytes_is_not_widened(run_on_gpu, rng, dtype):
    table, indices = rng.integers(0, 256, (64, 99)).astype(dtype), np.array([63, 1, -5])
    y, weight_bytes = run_on_gpu("rows = Gather(w, x)  y = Cast<to=1>(rows)", indices, {"w": table})
    np.testing.assert_array_equal(y, table[indices])
    assert weight_bytes < 1.2 * table.size
