"""The tilings' IR, on an interpreter that checks every memory access. It needs no adapter."""

from functools import partial

import numpy as np
import pytest

from hal.codegen.kernels.matmul import Matmul
from hal_gpu.compiler.matmul_schedule import schedule_matmul
from hal_gpu.tilings import Tiling
from tests.codegen.interpreter import assert_matches_reference

TEXT = """g (float[1, 2, H, W] x) => (float[1, 3, ?, ?] y) {
    a = Conv<pads = [1, 0, 0, 1]>(x, w)  b = Transpose<perm = [0, 1, 3, 2]>(a)  y = MatMul(a, b)
}"""
WEIGHTS = {"w": np.random.default_rng(0).standard_normal((3, 2, 2, 2), np.float32) / 4}


@pytest.mark.parametrize("is_dynamic", [False, True], ids=["static", "dynamic"])
@pytest.mark.parametrize(
    "tiling",
    [Tiling(2, 8, 2, 1), Tiling(1, 4, 1, 2, split_k=2), Tiling(2, 4, 2, 2, shared=True)],
    ids=lambda tiling: tiling.name,
)
def test_tilings_mask_every_load_that_can_leave_its_buffer(tiling, is_dynamic):
    def create_schedule(body):
        return partial(schedule_matmul, body, tiling) if isinstance(body, Matmul) else None

    assert_matches_reference(TEXT, WEIGHTS, {"H": 3, "W": 5}, is_dynamic, 1, create_schedule)
