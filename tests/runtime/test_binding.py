import numpy as np
import pytest

import hal
from tests.fakes import CHAIN, compute_chain, parse_model

X = np.float32([[1, -2, 3, -4], [0, 5, -6, 7]])
PLAN_OPTIONS = [
    {"backends": "cpu"},
    {"backends": "reference"},
    {"backends": "cpu,reference", "exclude": {"cpu": ["Neg"]}},
]


@pytest.mark.parametrize("options", PLAN_OPTIONS, ids=str)
@pytest.mark.parametrize("layout", [np.array, np.float64, np.asfortranarray])
def test_a_bound_call_sees_the_current_inputs(options, layout):
    x, y = layout(X.copy()), np.zeros_like(X)
    call = hal.compile(parse_model(CHAIN), **options).bind({"x": x}, {"y": y})
    for scale in (1, -0.5):
        x[...] = X * scale
        call()
        np.testing.assert_allclose(y, compute_chain(X * scale), rtol=1e-6)


def test_an_output_may_be_the_input():
    proto = parse_model("g (float[2, 2] x) => (float[2, 2] y) { y = MatMul(x, x) }")
    x = np.float32([[1, 2], [3, 4]])
    hal.compile(proto).bind(x, x)()
    assert x.tolist() == [[7, 10], [15, 22]]


def test_a_bound_call_uses_tensors_and_raises_after_close():
    desc = hal.TensorDesc(dtype="float32", shape=X.shape)
    x, y = (hal.get_backend("cpu").create_tensor(desc, shared=shared) for shared in (True, False))
    compiled = hal.compile(parse_model(CHAIN))
    call, array_call = compiled.bind(x, y), compiled.bind(X, np.zeros_like(X))
    x.write(X)
    call()
    np.testing.assert_allclose(y.numpy(), compute_chain(X), rtol=1e-6)
    np.testing.assert_array_equal(compiled.run(x)["y"], y.numpy())
    y.close()
    with pytest.raises(hal.InputError, match="closed"):
        call()
    compiled.close()
    with pytest.raises(hal.HalError, match="closed"):
        array_call()


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize(
    "outputs",
    [
        {"z": X.copy()},
        {"y": np.float64(X)},
        {"y": X[:, :3].copy()},
        {"y": X[:1].copy()},
        {"y": X.tolist()},
    ],
)
def test_an_invalid_output_buffer_is_refused(backend, outputs):
    with pytest.raises(hal.InputError, match="output"):
        hal.compile(parse_model(CHAIN), backends=backend).bind(X, outputs)()
