"""A model's shapes share their large weights on disk."""

import numpy as np
import pytest

from hal.artifacts.eviction import compute_disk_usage
from hal.runtime.compiled_model import get_runner
from hal_gpu.runtime import weights
from tests.fakes import parse_model

# The reflected axis must be static, so each row count has its own program.
TEXT = """g (float[N, 256] x) => (float[?, 256] y) {
    padded = Pad<mode = "reflect">(x, pads)  y = MatMul(padded, w)
}"""


@pytest.fixture
def run_with_rows(compile_on_gpu, rng):
    """Runs one model on a number of rows, checks the result, and returns its weights file."""
    w = rng.standard_normal((256, 256), np.float32)
    compiled = compile_on_gpu(parse_model(TEXT, w=w, pads=[0, 0, 1, 0]), tiling="direct-4x4-8x8")

    def run(rows):
        x = rng.standard_normal((rows, 256), np.float32)
        np.testing.assert_allclose(compiled.run(x)["y"][:rows], x @ w, atol=1e-4)
        files = get_runner(compiled).engine.get_program([x]).build.directory.list_files().values()
        return max(files, key=lambda path: path.stat().st_size)

    return run


def test_a_new_shape_packs_nothing_and_takes_no_more_disk_space(run_with_rows, monkeypatch):
    first = run_with_rows(2)
    monkeypatch.setattr(weights, "_write_file", lambda *_: pytest.fail("packed again"))
    second = run_with_rows(3)
    assert first != second and first.samefile(second)
    assert (
        compute_disk_usage(first.parent) + compute_disk_usage(second.parent)
        < 1.2 * first.stat().st_size
    )


@pytest.mark.parametrize("damage", ["delete", "zero"])
def test_a_file_that_was_deleted_or_changed_is_written_again(run_with_rows, damage):
    first = run_with_rows(2)
    content = first.read_bytes()
    first.unlink() if damage == "delete" else first.write_bytes(bytes(len(content)))
    assert run_with_rows(3).read_bytes() == content


@pytest.mark.parametrize("tiling", ["direct-4x4-8x8", "shared-4x4-16x16"])
def test_symmetric_int8_weights_take_a_byte_each(compile_on_gpu, get_executor, rng, tiling):
    text = "g (uint8[3, 70] x) => (int32[3, 32] y) { y = MatMulInteger(x, w, zero) }"
    x, w = rng.integers(0, 256, (3, 70), np.uint8), rng.integers(-128, 128, (70, 32), np.int8)
    compiled = compile_on_gpu(parse_model(text, w=w, zero=np.uint8(9)), tiling=tiling)
    np.testing.assert_array_equal(compiled.run(x)["y"], (x.astype(int) - 9) @ w)
    assert [*get_executor(compiled, x)._program.constants.values()] == [w.nbytes]


def test_one_constant_packed_in_two_ways_is_two_constants(assert_matches_cpu, rng):
    text = """g (float[4, 16] x) => (float[4, 16] y) {
        a = Gemm(x, w)  b = Gemm<transB = 1>(a, w)  c = ReduceSum(w)  y = Add(b, c)
    }"""
    x, w = (rng.standard_normal((n, 16), np.float32) for n in (4, 16))
    assert_matches_cpu(parse_model(text, w=w), x)
