"""Devices, computing, the timeline, and the lifetimes of tensors, graphs and contexts."""

import asyncio
import gc
import os
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import hal
from hal import webnn
from hal.webnn import devices, timeline
from tests.fakes import FakePlugin

X = np.float32([1, 2])


def build_doubling_graph(context, shape=(2,), name="y"):
    builder = webnn.MLGraphBuilder(context)
    return builder.build({name: builder.input("x", shape) * 2})


def create_tensors(context, count=2, shape=(2,)):
    return [context.create_tensor(shape, readable=True, writable=True) for _ in range(count)]


class GatedContext:
    """A context on a fake device with its own memory. Runs block on `gate`, then raise `error`."""

    def __init__(self, register):
        self.gate, self.started = threading.Event(), threading.Event()
        self.error, self.run_count = None, 0
        self.plugin = register(FakePlugin("fake", on_run=self.on_run, device_memory=True))
        self.context = webnn.create_context(backends=["fake"], cache=False)
        self.graph = build_doubling_graph(self.context)
        self.a, self.b = create_tensors(self.context)
        self.context.write_tensor(self.a, X)

    def on_run(self, inputs):
        self.started.set()
        assert self.gate.wait(30)
        self.run_count += 1
        if self.error:
            raise self.error

    def dispatch_graph(self, source, target):
        self.context.dispatch(self.graph, {"x": source}, {"y": target})

    def drain_timeline(self):
        self.gate.set()
        self.context._timeline.submit(int).result()


@pytest.fixture
def gated(register):
    gated_context = GatedContext(register)
    yield gated_context
    gated_context.drain_timeline()
    gated_context.context.destroy()


def get_backend_names(context):
    return [backend.name for backend in context.backends]


def test_a_device_type_selects_that_device_with_cpu_fallback(register):
    register(FakePlugin("fake", {"Mul"}))
    context = webnn.create_context(device_type="npu", power_preference="low-power", threads=1)
    assert get_backend_names(context) == ["fake", "cpu", "reference"]
    assert (context.accelerated, context.options.power) == (True, "low-power")
    assert build_doubling_graph(context).plan.backends == ["fake"]
    for options in ({"device_type": "cpu"}, {"accelerated": False}):
        context = webnn.create_context(**options)
        assert (get_backend_names(context), context.accelerated) == (["cpu", "reference"], False)


def test_low_power_prefers_an_integrated_gpu(register):
    register(FakePlugin("discrete", type="gpu"))
    plugin = FakePlugin("integrated", type="gpu")
    plugin.device = plugin.device.model_copy(update={"integrated": True})
    register(plugin)
    assert get_backend_names(webnn.create_context(device_type="gpu"))[0] == "discrete"
    assert (
        get_backend_names(webnn.create_context(device_type="gpu", power_preference="low-power"))[0]
        == "integrated"
    )


def test_a_missing_device_is_an_error(monkeypatch):
    monkeypatch.setattr(devices, "get_backends", lambda *args, **options: [])
    with pytest.raises(hal.UnsupportedError, match="there is no npu device"):
        webnn.create_context(device_type="npu")


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"device_type": "tpu"}, webnn.ValidationError, "unknown device_type"),
        ({"power_preference": "low"}, webnn.ValidationError, "unknown power_preference"),
        ({"device_type": "gpu", "accelerated": False}, hal.OptionError, "contradicts"),
        ({"device_type": "cpu", "backends": ["cpu"]}, hal.OptionError, "cannot be combined"),
        ({"power_preference": "low-power", "power": "default"}, hal.OptionError, "contradicts"),
        ({"backends": ["cpuu"]}, hal.OptionError, "did you mean 'cpu'"),
        ({"thread": 1}, hal.OptionError, "did you mean 'threads'"),
    ],
)
def test_invalid_context_options_are_rejected(options, error, message):
    with pytest.raises(error, match=message):
        webnn.create_context(**options)


@pytest.mark.parametrize("size", [2, 1 << 18])
@pytest.mark.parametrize("name", ["y", "x"])
def test_computing_into_the_callers_arrays(context, size, name):
    graph, x = build_doubling_graph(context, [size], name), np.arange(size, dtype=np.float32)
    for target in (np.zeros(size, "f"), np.zeros(2 * size, "f")[::2], x):
        expected = x * 2
        assert context.compute(graph, {"x": x}, {name: target})[name] is target
        assert_array_equal(target, expected)


def test_outputs_without_a_buffer_are_allocated(context, builder):
    x, target = builder.input("x", [2]), np.zeros(2, "f")
    graph = builder.build({"minus": -x, "twice": x + x})
    results = asyncio.run(context.compute_async(graph, X, {"twice": target}))
    assert results["twice"] is target
    assert_array_equal(list(results.values()), [-X, X + X])
    with pytest.raises(webnn.DataError, match="share memory"):
        context.compute(graph, X, {"minus": target, "twice": target})


@pytest.mark.parametrize(
    ("inputs", "outputs", "message"),
    [
        ({}, None, "missing input 'x'"),
        ({"x": X[:1]}, None, "Axis 0 must have size 2"),
        (X, {"z": X}, "no output 'z'"),
        (X, {"y": np.zeros(2)}, "needs a writable array of float32"),
        (X, {"y": np.zeros((1, 2), "f")}, "needs a writable array"),
        (X, {"y": np.broadcast_to(X, 2)}, "needs a writable array"),
        (X, np.zeros(2, "f"), "must be a dict"),
    ],
)
def test_invalid_arrays_are_type_errors_and_input_errors(context, inputs, outputs, message):
    graph = build_doubling_graph(context)
    with pytest.raises(TypeError, match=message):
        context.compute(graph, inputs, outputs)
    with pytest.raises(hal.InputError, match=message):
        asyncio.run(context.compute_async(graph, inputs, outputs))


def test_a_tensor_starts_at_zero_and_accepts_each_form_of_data(context):
    tensor = context.create_tensor([2, 1], "int32", readable=True, writable=True)
    assert (tensor.shape, tensor.data_type, tensor.constant) == ((2, 1), "int32", False)
    assert_array_equal(context.read_tensor(tensor), np.zeros((2, 1), np.int32), strict=True)
    for start, data in enumerate(([[0], [1]], np.int32([1, 2]), np.int32([2, 3]).tobytes())):
        context.write_tensor(tensor, data)
        flat = np.zeros(2, np.int32)
        assert context.read_tensor(tensor, flat) is flat
        assert_array_equal(flat, [start, start + 1])
    context.read_tensor(tensor)[:] = 9
    assert_array_equal(asyncio.run(context.read_tensor_async(tensor)), [[2], [3]])


def test_a_flat_uint8_array_is_treated_as_raw_bytes(context):
    (tensor,), raw = create_tensors(context, 1), X.view(np.uint8)
    context.write_tensor(tensor, raw)
    for target in (bytearray(8), np.zeros(8, np.uint8)):
        assert_array_equal(context.read_tensor(tensor, target), X)
        assert bytes(target) == X.tobytes()
    context.write_tensor(tensor, raw[:2])  # one for each element, so these are values and not bytes
    assert_array_equal(context.read_tensor(tensor), raw[:2])
    with pytest.raises(webnn.DataError, match="writable"):
        context.read_tensor(tensor, bytes(8))


def test_a_short_dispatch_runs_in_the_callers_thread_but_never_ahead_of_the_queue(
    gated, monkeypatch
):
    threads, gate = [], threading.Event()
    monkeypatch.setattr("hal.webnn.context._MAX_INLINE_DISPATCH_SECONDS", 60)
    gated.started.set = lambda: threads.append(threading.current_thread())
    for _ in range(2):
        gated.dispatch_graph(gated.a, gated.b)
        gated.drain_timeline()
    gated.context._timeline.submit(gate.wait, 30)
    gated.context.write_tensor(gated.a, X * 3)
    gated.dispatch_graph(gated.a, gated.b)
    gate.set()
    assert_array_equal(gated.context.read_tensor(gated.b), X * 6)
    assert [thread is threading.current_thread() for thread in threads] == [False, True, False]
    gated.b.destroy()
    with pytest.raises(webnn.ValidationError, match="destroyed"):
        gated.dispatch_graph(gated.a, gated.b)


def test_tensors_on_a_real_gpu(gpu_context):
    graph, (a, b) = build_doubling_graph(gpu_context), create_tensors(gpu_context)
    gpu_context.write_tensor(a, X)
    for source, target in ((a, b), (b, a), (a, b)):
        gpu_context.dispatch(graph, {"x": source}, {"y": target})
    assert (graph.plan.backends, a._storage.backend.name) == (["gpu"], "gpu")
    assert_array_equal(gpu_context.read_tensor(b), X * 8)


def test_invalid_reads_and_writes_are_rejected(context):
    inaccessible, (tensor, destroyed) = context.create_tensor([2]), create_tensors(context)
    destroyed.destroy()
    destroyed.destroy()
    foreign = create_tensors(webnn.create_context(backends=["cpu"]))[0]
    for invalid, message in (
        (inaccessible, "able=True"),
        (destroyed, "destroyed"),
        (foreign, "another"),
        (X, "MLT"),
    ):
        with pytest.raises(webnn.ValidationError, match=f"^read_tensor: .*{message}"):
            context.read_tensor(invalid)
        with pytest.raises(webnn.ValidationError, match=f"^write_tensor: .*{message}"):
            context.write_tensor(invalid, X)
    for data in (np.zeros(3, "f"), b"123", "text"):
        with pytest.raises(webnn.DataError):
            context.write_tensor(tensor, data)
        with pytest.raises(webnn.DataError):
            context.read_tensor(tensor, data)


def test_invalid_dispatches_are_rejected(context):
    graph, (a, b, destroyed) = build_doubling_graph(context), create_tensors(context, 3)
    destroyed.destroy()
    other = webnn.create_context(backends=["cpu"])
    for inputs, message in (
        ({}, "inputs must be 'x'; got none"),
        ({"x": a, "z": a}, "got 'x', 'z'"),
        ({"x": b}, "appears twice"),
        ({"x": X}, "must be an MLTensor"),
        ({"x": destroyed}, "destroyed"),
        ({"x": other.create_tensor([2])}, "another context"),
        ({"x": context.create_tensor([2, 1])}, r"must be float32\[2\]"),
        ({"x": context.create_tensor([2], "int32")}, r"must be float32\[2\]"),
        ({"x": context.create_constant_tensor(X)}, "constant"),
    ):
        with pytest.raises(webnn.ValidationError, match=f"^dispatch: .*{message}"):
            context.dispatch(graph, inputs, {"y": b})
    for call in (other.compute, other.dispatch):
        with pytest.raises(webnn.ValidationError, match="graph is from another context"):
            call(graph, {"x": a}, {"y": b})


def test_a_constant_tensor_is_shared_by_graphs_and_can_be_destroyed_after_build(context):
    tensor, graphs = context.create_constant_tensor(X), []
    assert (tensor.constant, tensor.readable, tensor.writable) == (True, False, False)
    for factor in (2, 3):
        builder = webnn.MLGraphBuilder(context)
        graphs.append(builder.build({"y": builder.constant(tensor) * factor}))
    unbuilt = webnn.MLGraphBuilder(context)
    y = -unbuilt.constant(tensor)
    tensor.destroy()
    assert_array_equal([context.compute(graph)["y"] for graph in graphs], [X * 2, X * 3])
    for call in (lambda: unbuilt.build({"y": y}), lambda: unbuilt.constant(tensor)):
        with pytest.raises(webnn.ValidationError, match="destroyed"):
            call()
    with pytest.raises(webnn.ValidationError, match="not from create_constant_tensor"):
        unbuilt.constant(context.create_tensor([2]))


def test_queued_work_runs_in_order_on_the_data_of_its_call(gated):
    data, (c,) = X * 10, create_tensors(gated.context, 1)
    gated.dispatch_graph(gated.a, gated.b)
    gated.context.write_tensor(gated.a, data)
    data[:] = 0
    gated.dispatch_graph(gated.a, c)
    earlier_read = gated.context.read_tensor_async(gated.a)
    gated.dispatch_graph(gated.b, gated.a)
    assert gated.run_count == 0
    gated.drain_timeline()
    assert_array_equal(asyncio.run(earlier_read), X * 10)
    assert_array_equal(
        [gated.context.read_tensor(t) for t in (gated.a, gated.b, c)], [X * 4, X * 2, X * 20]
    )


def test_threads_share_a_context(context):
    graph = build_doubling_graph(context)

    def run_alternating_dispatches(start):
        a, b = create_tensors(context)
        context.write_tensor(a, X * start)
        for _ in range(40):
            context.dispatch(graph, {"x": a}, {"y": b})
            a, b = b, a
        with a, b:
            return context.read_tensor(a)

    with ThreadPoolExecutor(4) as pool:
        assert_array_equal(
            list(pool.map(run_alternating_dispatches, range(12))),
            [X * n * 2**40 for n in range(12)],
        )


def test_a_caller_blocks_when_the_queue_is_full(gated, monkeypatch):
    monkeypatch.setattr(timeline, "MAX_PENDING_TASKS", 2)
    gated.dispatch_graph(gated.a, gated.b)
    gated.dispatch_graph(gated.b, gated.a)
    with ThreadPoolExecutor(1) as pool:
        write = pool.submit(gated.context.write_tensor, gated.b, X)
        with pytest.raises(TimeoutError):
            write.result(0.05)
        gated.gate.set()
    assert_array_equal(gated.context.read_tensor(gated.b), X)


def test_destroying_waits_for_queued_work(gated):
    gated.dispatch_graph(gated.a, gated.b)
    gated.a.destroy()
    gated.graph.destroy()
    gated.graph.destroy()
    assert gated.plugin.executor_count == 1
    with pytest.raises(webnn.InvalidStateError, match="destroyed"):
        gated.dispatch_graph(gated.b, gated.a)
    with pytest.raises(webnn.InvalidStateError, match="destroyed"):
        gated.context.compute(gated.graph, X)
    gated.gate.set()
    assert_array_equal(gated.context.read_tensor(gated.b), X * 2)
    assert (gated.plugin.executor_count, gated.plugin.tensor_count) == (0, 1)


def test_a_pending_read_is_unaffected_by_other_failed_or_canceled_reads(gated):
    async def main():
        gated.dispatch_graph(gated.a, gated.b)
        failing_read, canceled_read, successful_read = (
            asyncio.create_task(gated.context.read_tensor_async(t))
            for t in (gated.a, gated.b, gated.b)
        )
        await asyncio.sleep(0)
        gated.a.destroy()
        canceled_read.cancel()
        gated.gate.set()
        with pytest.raises(webnn.InvalidStateError, match="destroyed before it was read"):
            await failing_read
        assert_array_equal(await successful_read, X * 2)

    asyncio.run(main())


def test_a_failed_dispatch_is_raised_by_every_read_that_depends_on_it(gated):
    (c,), gated.error = create_tensors(gated.context, 1), RuntimeError("overheated")
    gated.dispatch_graph(gated.a, gated.b)
    gated.dispatch_graph(gated.b, c)
    gated.gate.set()
    for tensor in (gated.b, c):
        with pytest.raises(hal.BackendError, match="overheated"):
            gated.context.read_tensor(tensor)
    assert_array_equal(gated.context.read_tensor(gated.a), X)
    gated.error = None
    gated.context.write_tensor(gated.b, X)
    gated.dispatch_graph(gated.b, c)
    assert_array_equal(gated.context.read_tensor(c), X * 2)
    assert not gated.context.lost.done()


def test_destroying_a_context_discards_queued_work_and_frees_everything(gated):
    context, builder = gated.context, webnn.MLGraphBuilder(gated.context)
    gated.dispatch_graph(gated.a, gated.b)
    gated.dispatch_graph(gated.b, gated.a)
    assert gated.started.wait(30)
    context.destroy()
    context.destroy()
    assert "destroy()" in context.lost.result(0).message
    gated.drain_timeline()
    assert (gated.run_count, gated.plugin.executor_count, gated.plugin.tensor_count) == (1, 0, 0)
    for call in (
        lambda: webnn.MLGraphBuilder(context),
        lambda: builder.input("x", [1]),
        lambda: context.create_tensor([1]),
        lambda: context.create_constant_tensor(X),
        lambda: context.compute(gated.graph, X),
        lambda: gated.dispatch_graph(gated.a, gated.b),
    ):
        with pytest.raises(webnn.InvalidStateError, match=r"destroy\(\) was called"):
            call()
    with pytest.raises(webnn.ValidationError, match=r"destroy\(\) was called"):
        context.read_tensor(gated.a)


@pytest.mark.parametrize("queued", [False, True])
def test_a_lost_device_loses_the_context(gated, queued):
    async def main():
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(gated.context.lost, 0.01)
        gated.error = hal.DeviceLostError("unplugged")
        gated.gate.set()
        if queued:
            gated.dispatch_graph(gated.a, gated.b)
        else:
            with pytest.raises(hal.DeviceLostError):
                gated.context.compute(gated.graph, X)
        return await asyncio.wait_for(gated.context.lost, 30)

    assert "unplugged" in asyncio.run(main()).message
    with pytest.raises(webnn.InvalidStateError, match="unplugged"):
        gated.context.compute(gated.graph, X)


def test_unreferenced_graphs_and_tensors_are_garbage_collected(context):
    graph, (a, b) = build_doubling_graph(context), create_tensors(context)
    context.dispatch(graph, {"x": a}, {"y": b})
    context.read_tensor(b)
    memory = weakref.ref(np.asarray(a._storage))
    a.destroy()
    context.read_tensor(b)
    assert memory() is None
    references = [weakref.ref(graph), weakref.ref(b)]
    context._timeline.submit(int).result()
    del graph, b
    gc.collect()
    assert [ref() for ref in references] == [None, None]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_the_timeline_works_in_a_forked_child(context):
    graph, (a, b) = build_doubling_graph(context), create_tensors(context)
    context.write_tensor(a, X)
    context.dispatch(graph, {"x": a}, {"y": b})
    context.read_tensor(b)
    if (child := os.fork()) == 0:
        try:
            context.dispatch(graph, {"x": b}, {"y": a})
            os._exit(int(context.read_tensor(a)[1]))
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 8


def test_compute_async_reads_its_inputs_at_the_call(context):
    x = X.copy()
    coroutine = context.compute_async(build_doubling_graph(context), x)
    x[:] = 0
    assert_array_equal(asyncio.run(coroutine)["y"], X + X)
