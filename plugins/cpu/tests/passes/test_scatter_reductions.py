"""ScatterND with a reduction applies every update, on any number of threads."""

import numpy as np
import onnx
import pytest

import hal


def run_scatter(data, indices, updates, reduction="add"):
    model = onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["": 18]>
        g (float[] x, int64[] i, float[] u) => (float[] y) {{
            y = ScatterND <reduction = "{reduction}"> (x, i, u)
        }}""")
    with hal.compile(model, backends=["cpu"], threads=4, cache=False) as compiled:
        return [compiled.run({"x": data, "i": indices, "u": updates})["y"] for _ in range(5)]


def test_no_update_is_lost_between_threads():
    ones = np.ones((100_000, 16), np.float32)
    for result in run_scatter(ones[:1], np.zeros((len(ones), 1), np.int64), ones):
        np.testing.assert_array_equal(result, ones[:1] + len(ones))


@pytest.mark.parametrize(("reduction", "function"), [("mul", np.multiply), ("max", np.maximum)])
@pytest.mark.parametrize("shape", [(2, 5, 1), (6, 2), (3,), (0, 2)])
def test_scatter_matches_numpy(shape, reduction, function):
    rng = np.random.default_rng(0)
    data, indices = rng.random((3, 4, 3), np.float32), rng.integers(-3, 3, shape)
    updates, expected = rng.random(shape[:-1] + data.shape[shape[-1] :], np.float32), data.copy()
    function.at(expected, tuple(np.moveaxis(indices, -1, 0)), updates)
    np.testing.assert_allclose(run_scatter(data, indices, updates, reduction)[0], expected, 1e-6)


def test_index_outside_its_axis_is_an_error():
    with pytest.raises(hal.HalError):
        run_scatter(np.ones((3, 4), np.float32), np.array([[0, 4]]), np.ones(1, np.float32))


@pytest.mark.parametrize("op_type", ["ScatterElements", "ScatterND"])
@pytest.mark.parametrize(("dtype", "reduction"), [("float16", "add"), ("bool", "max")])
def test_reduction_that_would_fail_in_the_run_is_declined(op_type, dtype, reduction):
    model = onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["": 18]>
        g ({dtype}[2, 1] x, int64[2, 1] i) => ({dtype}[2, 1] y) {{
            y = {op_type} <reduction = "{reduction}"> (x, i, x)
        }}""")
    with pytest.raises(hal.UnsupportedError, match=f"cannot scatter {dtype}"):
        hal.compile(model, backends=["cpu"])
