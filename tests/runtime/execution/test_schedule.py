import numpy as np
import pytest

import hal
from tests import fakes
from tests.fakes import FakePlugin, FakeTensor, parse_model

X = np.float32([[1, -2, 3, -4]])


def test_a_partition_without_inputs_may_return_arrays_to_a_later_one(register, monkeypatch):
    def run(self, inputs):
        """Return tensors for tensor inputs, and arrays otherwise."""
        has_tensors = any(isinstance(value, FakeTensor) for value in inputs)
        tensors = inputs if has_tensors else [FakeTensor(None, self.fake, x) for x in inputs]
        results = run_on_tensors(self, tensors)
        return results if has_tensors else [tensor.data for tensor in results]

    run_on_tensors = fakes._Executor.run
    monkeypatch.setattr(fakes._Executor, "run", run)
    monkeypatch.setattr(fakes._Executor, "takes_arrays", True)
    register(FakePlugin(supported_ops={"RandomUniform", "Sub"}, device_memory=True))
    text = "g () => (float[4] y) { a = RandomUniform<shape=[4]>()  b = Neg(a)  y = Sub(b, a) }"
    with hal.compile(parse_model(text), backends=["fake", "cpu"]) as compiled:
        assert [part.backend for part in compiled.plan.partitions] == ["fake", "cpu", "fake"]
        y = compiled.run()["y"]
    assert type(y) is np.ndarray
    assert ((y >= -2) & (y <= 0)).all()


def test_values_stay_on_a_device_and_weights_are_shared(register):
    fake = register(FakePlugin(supported_ops={"Mul", "Add"}, device_memory=True))
    graph = parse_model(
        "g (float[1, 4] x) => (float[1, 4] y) { a = Mul(x, w) b = Neg(a) c = Add(a, b) d = Add(c, x) y = Mul(d, w) }",
        w=np.float32([2]),
    )
    compiled = hal.compile(graph, backends="fake,cpu")
    np.testing.assert_array_equal(compiled.run(X)["y"], 2 * X)
    assert fake.events == [("upload", "x"), ("download", "a"), ("upload", "b"), ("download", "y")]
    first, second = (graph.ir.graph.initializers["w"].const_value for graph in fake.graphs)
    assert (first is second, fake.tensor_count) == (True, 0)


def test_values_are_freed_after_their_last_use_and_on_failure(register):
    tensor_counts = []
    fake = register(
        FakePlugin(
            supported_ops={"Relu"},
            device_memory=True,
            on_run=lambda _: tensor_counts.append(fake.tensor_count),
        )
    )
    body = " ".join(f"a{i} = Relu(v{i}) v{i + 1} = Neg(a{i})" for i in range(6))
    compiled = hal.compile(
        parse_model(f"g (float[1, 4] v0) => (float[1, 4] v6) {{ {body} }}"), backends="fake,cpu"
    )
    compiled.run(X)
    fake.on_run = lambda _: 1 / 0
    with pytest.raises(hal.BackendError):
        compiled.run(X)
    assert (tensor_counts, fake.tensor_count) == ([1] * 6, 0)


def test_the_plans_transfers_are_the_copies_that_run(register):
    first = register(FakePlugin("first", {"Relu"}, device_memory=True))
    second = register(FakePlugin("second", {"Neg", "Add"}, device_memory=True))
    with hal.compile(parse_model(fakes.CHAIN), backends="first,second,cpu") as compiled:
        compiled.run(X)
        assert [(t.value, t.source, t.target) for t in compiled.plan.transfers] == [
            ("x", "host", "first"),
            ("a", "first", "second"),
            ("x", "host", "second"),
            ("c", "second", "cpu"),
        ]
    assert first.events == [("upload", "x"), ("download", "a")]
    assert second.events == [("upload", "a"), ("upload", "x"), ("download", "c")]
