import asyncio
import concurrent.futures
import os
import subprocess
import sys
import threading
from contextlib import suppress

import numpy as np
import pytest

import hal
from hal.runtime.scheduling import backlog
from tests.fakes import ROOT, parse_model
from tests.runtime.flaky_plugin import RAISE_ERROR, WAIT_FOR_CANCEL, FlakyPlugin, create_rows
from tests.runtime.gated_plugin import NEG_MODEL, GatedPlugin, wait_until

LOOP_MODEL = """loop (float[1] x, int64 n) => (float[1] y) {
    y = Loop(n, "", x) <body = step (int64 i, bool go, float[1] a) => (bool on, float[1] b) {
        on = Identity(go)  b = Sin(a)
    }>
}"""


@pytest.fixture
def gate(register):
    return register(GatedPlugin())


@pytest.fixture
def gated_model(gate):
    with hal.compile(NEG_MODEL, backends=["gate"]) as compiled:
        yield compiled
        gate.release()


def test_submit_returns_a_future_of_the_outputs():
    proto = parse_model("proto (float[N] x) => (float[N] a, float[N] b) { a = Neg(x)  b = Abs(x) }")
    with hal.compile(proto, backends=["cpu"]) as compiled:
        futures = [compiled.submit([-float(i)]) for i in range(50)]
        assert isinstance(futures[0], concurrent.futures.Future)
        assert [f.result()["a"][0] for f in futures] == list(range(50))
        assert list(compiled.submit([1.0], outputs=["b"]).result()) == ["b"]
        assert list(compiled.run([1.0], timeout=30)) == ["a", "b"]


def test_submit_copies_its_inputs(gate, gated_model):
    gate.occupy_device(gated_model, create_rows(0))
    x = create_rows(1)
    future = gated_model.submit(x)
    x[:] = 2
    gate.release()
    np.testing.assert_array_equal(future.result()["y"], create_rows(-1))


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({"inputs": np.zeros(3)}, hal.InputError, "rank"),
        ({"outputs": ["z"]}, hal.InputError, "no output 'z'"),
        ({"timeout": -1}, hal.OptionError, "timeout"),
        ({"timeout": "1"}, hal.OptionError, "timeout"),
        ({"timeout": float("nan")}, hal.OptionError, "timeout"),
        ({"priority": "hihg"}, hal.OptionError, "did you mean 'high'"),
        ({"hints": {"gate": {"a": 1}}}, hal.OptionError, "takes no hints"),
    ],
)
def test_an_invalid_request_raises_in_submit(gated_model, settings, error, message):
    with pytest.raises(error, match=message):
        gated_model.submit(**{"inputs": create_rows(1)} | settings)


def test_models_share_their_device_by_priority(gate, gated_model):
    with (
        hal.compile(NEG_MODEL, backends=["gate"], priority="low") as low,
        hal.compile(NEG_MODEL, backends=["gate"], priority="high") as high,
    ):
        gate.occupy_device(gated_model, create_rows(0))
        futures = [
            low.submit(create_rows(5)),
            gated_model.submit(create_rows(3)),
            high.submit(create_rows(1)),
        ]
        futures += [low.submit(create_rows(2), priority="high"), gated_model.submit(create_rows(4))]
        gate.release()
        concurrent.futures.wait(futures)
    assert gate.run_order == [1, 2, 3, 4, 5]


def test_no_priority_starves(gate, gated_model):
    gate.occupy_device(gated_model, create_rows(0))
    futures = [
        gated_model.submit(create_rows(1), priority="low"),
        gated_model.submit(create_rows(2)),
    ]
    futures += [gated_model.submit(create_rows(3), priority="high") for _ in range(60)]
    gate.release()
    concurrent.futures.wait(futures)
    assert {gate.run_order.index(1), gate.run_order.index(2)} == {16, 17}


def test_status_is_busy_only_while_there_is_work(gate, gated_model):
    backend = hal.get_backend("gate")
    assert backend.status == "available"
    future = gate.occupy_device(gated_model, create_rows(0))
    assert backend.status == "busy"
    assert backend in hal.get_backends()
    assert hal.get_backend("cpu").status == "available"
    gate.release()
    future.result()
    assert backend.status == "available"

    statuses = []
    gate.on_run = lambda inputs: statuses.append(backend.status)
    gated_model.run(create_rows(0))
    assert (statuses, backend.status) == (["busy"], "available")


def test_a_cancelled_request_never_runs(gate, gated_model):
    running = gate.occupy_device(gated_model, create_rows(0))
    cancelled, retained = gated_model.submit(create_rows(1)), gated_model.submit(create_rows(2))
    assert cancelled.cancel()
    assert concurrent.futures.wait([cancelled], timeout=0).done == {cancelled}
    assert not running.cancel()
    gate.release()
    retained.result()
    np.testing.assert_array_equal(running.result()["y"], create_rows(0))
    assert gate.run_order == [2]


def test_timeouts_expire_while_the_driver_is_blocked(gate, gated_model):
    running = gate.occupy_device(gated_model, create_rows(0), timeout=0.3)
    waiting, without_timeout = (
        gated_model.submit(create_rows(1), timeout=0.01),
        gated_model.submit(create_rows(2)),
    )
    with pytest.raises(hal.DeadlineError, match=r"0\.01 s, while it waited"):
        waiting.result()
    with pytest.raises(hal.DeadlineError, match="while it was running"):
        running.result()
    with pytest.raises(hal.DeadlineError):
        gated_model.run(create_rows(3), timeout=0)
    assert hal.get_backend("gate").status == "busy"
    gate.release()
    without_timeout.result()
    assert gate.run_order == [2]


def test_every_request_completes_when_deadlines_and_cancellations_race_with_runs():
    rng = np.random.default_rng(0)

    def run_client(timeouts):
        futures = [compiled.submit(create_rows(i), timeout=t) for i, t in enumerate(timeouts)]
        for future in futures[::7]:
            future.stop()
        assert not concurrent.futures.wait(futures, timeout=30).not_done
        for i, future in enumerate(futures):
            with suppress(hal.DeadlineError, concurrent.futures.CancelledError):
                np.testing.assert_array_equal(future.result()["y"], create_rows(-i))
        return compiled.run(create_rows(1), timeout=30)

    with (
        hal.compile(NEG_MODEL, backends=["cpu"], max_batch=4) as compiled,
        concurrent.futures.ThreadPoolExecutor(4) as pool,
    ):
        assert all(pool.map(run_client, rng.exponential(0.002, (40, 50))))


def test_a_timeout_stops_the_work_on_cpu():
    x = np.ones(1, np.float32)
    with hal.compile(parse_model(LOOP_MODEL), backends=["cpu"]) as compiled:
        with pytest.raises(hal.DeadlineError):
            compiled.run({"x": x, "n": np.int64(10**12)}, timeout=0.05)
        result = compiled.run({"x": x, "n": np.int64(1)}, timeout=30)
    np.testing.assert_allclose(result["y"], np.sin(x), rtol=1e-6)


def test_a_stream_keeps_its_state_through_a_timeout(gate):
    add = parse_model("add (float[1] x, float[1] s) => (float[1] t) { t = Add(x, s) }")
    with hal.compile(add, backends=["gate"]) as compiled:
        stream = compiled.stream({"t": "s"})
        stream.run([1.0], timeout=30)
        gate.occupy_device(compiled, {"x": [0.0], "s": [0.0]})
        with pytest.raises(hal.DeadlineError):
            stream.run([10.0], timeout=0.01)
        gate.release()
        assert stream.run([2.0], timeout=30)["t"] == 3


@pytest.mark.parametrize(("limit", "value"), [("MAX_REQUEST_COUNT", 3), ("MAX_INPUT_BYTES", 48)])
def test_a_full_queue_blocks_submit(gate, gated_model, monkeypatch, limit, value):
    monkeypatch.setattr(backlog, limit, value)
    gate.occupy_device(gated_model, create_rows(0))
    futures = [gated_model.submit(create_rows(i)) for i in (2, 9, 3)]
    with pytest.raises(hal.DeadlineError):
        gated_model.submit(create_rows(8), timeout=0.01)
    high_priority = gated_model.submit(create_rows(1), priority="high")
    with concurrent.futures.ThreadPoolExecutor() as pool:
        blocked_submit = pool.submit(gated_model.submit, create_rows(4))
        assert not concurrent.futures.wait([blocked_submit], timeout=0.05).done
        futures[1].cancel()
        last = blocked_submit.result(20)
    gate.release()
    concurrent.futures.wait([high_priority, last])
    assert gate.run_order == [1, 2, 3, 4]


def test_a_full_queue_does_not_block_the_event_loop(gate, gated_model, monkeypatch):
    monkeypatch.setattr(backlog, "MAX_REQUEST_COUNT", 2)

    async def main():
        tasks = [asyncio.create_task(gated_model.run_async(create_rows(i))) for i in range(8)]
        await asyncio.sleep(0.01)
        tasks.pop(5).cancel()
        with pytest.raises(hal.DeadlineError):
            await gated_model.run_async(create_rows(9), timeout=0.01)
        gate.release()
        return [int(result["y"][0, 0]) for result in await asyncio.gather(*tasks)]

    gate.occupy_device(gated_model, create_rows(0))
    assert asyncio.run(main()) == [0, -1, -2, -3, -4, -6, -7]
    assert gate.run_order == [0, 1, 2, 3, 4, 6, 7]


def test_stopping_a_running_request_stops_the_driver(register, tmp_path):
    flaky = register(FlakyPlugin(tmp_path))

    async def main():
        task = asyncio.create_task(compiled.run_async(create_rows(WAIT_FOR_CANCEL)))
        await asyncio.to_thread(wait_until, lambda: len(flaky.get_pids("run")) == 2)
        task.cancel()
        return await compiled.run_async(create_rows(1), hints={"flaky": {"add": 3}}, timeout=20)

    with hal.compile(NEG_MODEL, backends=["flaky"]) as compiled:
        future = compiled.submit(create_rows(WAIT_FOR_CANCEL))
        wait_until(lambda: flaky.get_pids("run"))
        future.stop()
        with pytest.raises(concurrent.futures.CancelledError):
            future.result()
        np.testing.assert_array_equal(asyncio.run(main())["y"], create_rows(2))
        with pytest.raises(hal.BackendError, match="no result"):
            compiled.submit(create_rows(RAISE_ERROR)).result()


def test_close_finishes_what_was_submitted(gate):
    with hal.compile(NEG_MODEL, backends=["gate"]) as compiled:
        gate.occupy_device(compiled, create_rows(0))
        futures = [compiled.submit(create_rows(i)) for i in range(5)]
        threading.Timer(0.05, gate.release).start()
    assert [f.result(0)["y"][0, 0] for f in futures] == [0, -1, -2, -3, -4]
    assert gate.executor_count == 0
    with pytest.raises(hal.HalError, match="closed"):
        compiled.submit(create_rows(0))


def test_an_exception_in_the_with_block_cancels_pending_requests(gate):
    with pytest.raises(KeyError), hal.compile(NEG_MODEL, backends=["gate"]) as compiled:
        gate.occupy_device(compiled, create_rows(0))
        waiting = compiled.submit(create_rows(1))
        waiting.add_done_callback(lambda _: gate.release())
        raise KeyError
    assert waiting.cancelled()
    assert gate.run_order == []


def test_a_callback_may_submit_to_a_full_queue_and_close(gate, gated_model, monkeypatch):
    monkeypatch.setattr(backlog, "MAX_REQUEST_COUNT", 1)
    futures = []

    def submit_and_close(_):
        future = gated_model.submit(create_rows(2))
        gated_model.close()
        futures.append(future)

    gate.occupy_device(gated_model, create_rows(0)).add_done_callback(submit_and_close)
    gated_model.submit(create_rows(1))
    gate.release()
    wait_until(lambda: futures)
    assert futures[0].cancelled()


def test_single_threaded_models_share_the_cores_of_a_cpu(register, monkeypatch):
    monkeypatch.setattr("hal.runtime.scheduling.device_queue.count_available_cpus", lambda: 2)
    gate = register(GatedPlugin(type="cpu"))
    models = [hal.compile(NEG_MODEL, backends=["gate"], threads=1) for _ in range(3)]
    gate.occupy_device(models[0], create_rows(0))
    gate.occupy_device(models[1], create_rows(1))
    third = models[2].submit(create_rows(2))
    assert not concurrent.futures.wait([third], timeout=0.05).done
    assert not third.running()
    gate.release()
    third.result()


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_has_queues_of_its_own(gate, gated_model):
    gate.occupy_device(gated_model, create_rows(0))
    gated_model.submit(create_rows(1))
    if (pid := os.fork()) == 0:
        try:
            gate.release()
            idle = hal.get_backend("gate").status == "available"
            gated_model.run(create_rows(2), timeout=20)
            os._exit(0 if idle and gate.run_order == [2] else 1)
        finally:
            os._exit(2)
    assert os.waitpid(pid, 0)[1] == 0


@pytest.mark.slow
def test_python_exits_cleanly_with_work_in_progress(tmp_path):
    (tmp_path / "m.onnx").write_bytes(parse_model(LOOP_MODEL).SerializeToString())
    script = f"""
import sys, time, hal
assert not {{"asyncio", "hal.ipc.worker", "hal.runtime.scheduling.device_queue"}} & set(sys.modules)
compiled = hal.compile({str(tmp_path / "m.onnx")!r}, backends=["cpu"])
futures = [compiled.submit({{"x": [1.0], "n": 10**12}}) for _ in range(3)]
time.sleep(0.1)
"""
    process = subprocess.run(
        [sys.executable, "-c", script], cwd=ROOT, capture_output=True, timeout=60
    )
    assert (process.returncode, process.stderr) == (0, b"")


@pytest.mark.parametrize("max_request_count", [1, 1024])
def test_run_async_copies_its_inputs_at_the_call(gate, gated_model, monkeypatch, max_request_count):
    monkeypatch.setattr(backlog, "MAX_REQUEST_COUNT", max_request_count)
    buffer, coroutines = create_rows(0), []
    for value in range(4):
        buffer[:] = value
        coroutines.append(gated_model.run_async(buffer))

    async def gather_results():
        return [int(outputs["y"][0, 0]) for outputs in await asyncio.gather(*coroutines)]

    assert asyncio.run(gather_results()) == [0, -1, -2, -3]
    with pytest.raises(hal.InputError):
        gated_model.run_async(np.zeros(3))
