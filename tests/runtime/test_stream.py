import json

import numpy as np
import onnx
import pytest

import hal
from hal.graph import metadata_keys
from tests.fakes import parse_model


def test_feedback_grows_a_cache():
    proto = parse_model(
        """g (float[B, 1] x, float[B, P] past) => (float[B, 1] y, float[B, T] present) {
            present = Concat<axis = 1>(past, x)  y = ReduceSum(present, axes) }""",
        axes=np.int64([1]),
    )
    compiled = hal.compile(proto)
    first, second = (compiled.stream(feedback={"present": "past"}) for _ in range(2))
    first.run([[1], [10]])["present"][...] = 99  # the caller's copy
    with pytest.raises(hal.InputError):
        first.run([[1, 2]])
    assert first.run([[2], [20]])["y"].tolist() == [[3], [30]]
    assert second.run({"x": [[1]], "past": [[5, 5]]})["y"] == 11
    first.reset()
    assert first.run([[4]], outputs=["y"]) == {"y": 4}
    with pytest.raises(hal.OptionError, match="no input 'passed'"):
        compiled.stream(feedback={"present": "passed"})


def test_state_with_an_unknown_batch_size_needs_an_initial_value():
    text = "g (float[?, 1] x, float[?, 1] h) => (float[?, 1] y) { y = Add(h, x) }"
    stream = hal.compile(parse_model(text)).stream(feedback={"y": "h"})
    with pytest.raises(hal.BackendError, match="h started empty"):
        stream.run([[1], [2]])
    stream.run({"x": [[1], [2]], "h": np.zeros((2, 1))})
    assert stream.run([[1], [1]])["y"].tolist() == [[2], [3]]


@pytest.mark.parametrize("state_node", ["Identity(x)", "Reshape(x, all)", "Abs(x)"])
def test_large_state_shares_no_memory_with_the_caller(state_node):
    text = f"g (float[N] x, float[N] last) => (float[N] y, float[N] state) {{ state = {state_node}"
    compiled = hal.compile(
        parse_model(text + " y = Sub(x, last) }", all=np.int64([-1])), backends="cpu"
    )
    stream, x = compiled.stream(feedback={"state": "last"}), np.zeros(100_000, np.float32)
    for _ in range(3):
        x += 1
        outputs = stream.run({"x": x})
        assert (outputs["y"] == 1).all()
        assert all(value.flags.owndata for value in outputs.values())
        outputs["state"][:] = 99
        compiled.run({"x": -x, "last": x})


def test_variables_are_hidden_and_carried_only_by_a_stream():
    proto = parse_model(
        "g (float[1] x, float[1] v) => (float[1] y, float[1] u) { u = Add(x, v) y = Neg(u) }"
    )
    onnx.helper.set_model_props(proto, {metadata_keys.STATE: json.dumps({"u": "v"})})
    compiled = hal.compile(proto)
    assert [desc.name for desc in (*compiled.inputs, *compiled.outputs)] == ["x", "y"]
    stream = compiled.stream()
    assert [compiled.run([1]) for _ in range(2)] == [{"y": -1}, {"y": -1}]
    assert [stream.run([1]) for _ in range(2)] == [{"y": -1}, {"y": -2}]
