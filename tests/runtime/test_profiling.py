import numpy as np
import pytest

import hal
from tests import fakes

X = np.ones((2, 4), np.float32)


@pytest.fixture
def compiled_model(register):
    register(fakes.FakePlugin("fake", {"Neg", "Add"}, device_memory=True))
    with hal.compile(fakes.parse_model(fakes.CHAIN), backends=["fake", "cpu"]) as compiled:
        yield compiled


def test_lists_partitions_and_transfers_in_execution_order(compiled_model):
    profile = compiled_model.profile(X, runs=2)
    assert [part.backend for part in profile.partitions] == ["cpu", "fake", "cpu"]
    transfers = {(t.value, t.target, t.bytes) for t in profile.transfers}
    assert transfers == {("a", "fake", 32), ("x", "fake", 32), ("c", "host", 32)}
    steps = [step for _, _, step in profile.steps]
    assert [step.start for step in steps[1:]] == [s.start + s.seconds for s in steps[:-1]]
    assert sum(step.seconds for step in steps) <= profile.seconds * (1 + 1e-9)
    assert [node.type for node in profile.nodes] == ["Relu", "Exp"]


def test_the_trace_has_an_event_for_each_step_and_node_on_a_named_track(compiled_model):
    events = compiled_model.profile(X, runs=1).trace()["traceEvents"]
    spans = [event for event in events if event["ph"] == "X"]
    assert len(spans) == 3 + 3 + 2
    assert {span["tid"] for span in spans} == {e["tid"] for e in events if e["ph"] == "M"}


def test_frees_device_memory(register):
    plugin = register(fakes.FakePlugin("fake", device_memory=True))
    hal.compile(fakes.parse_model(fakes.CHAIN), backends=["fake"]).profile(X)
    assert plugin.tensor_count == 0


def test_rejects_invalid_inputs_and_zero_runs(compiled_model):
    with pytest.raises(hal.OptionError, match="at least 1"):
        compiled_model.profile(X, runs=0)
    with pytest.raises(hal.InputError):
        compiled_model.profile(np.ones((2, 5), np.float32))


@pytest.mark.parametrize("trip_count", [1, 500])
def test_a_node_in_a_loop_has_one_row(trip_count):
    text = """g (int64 count, float[1] x) => (float[1] y) {
        y = Loop(count, , x) <body = b (int64 i, bool c, float[1] v) => (bool d, float[1] u) {
            d = Identity(c)  [sine] s = Sin(v)  [sum] u = Add(s, x) }> }"""
    with hal.compile(fakes.parse_model(text), backends="cpu") as compiled:
        profile = compiled.profile({"count": trip_count, "x": [1.0]}, runs=1)
    rows = [(node.name, node.call_count) for node in profile.nodes if node.type != "Identity"]
    assert rows == [("sine", trip_count), ("sum", trip_count)]
    assert ("sine (500 calls)" in str(profile)) == (trip_count == 500)
