import concurrent.futures
import gc
import os
import pickle
import shutil
import signal
import subprocess
import sys
import tempfile
import warnings
from contextlib import suppress

import numpy as np
import onnx
import psutil
import pytest

import hal
from hal.ipc import stall_detector
from hal.registry.discovery import list_plugins
from hal.runtime.compiled_model import get_runner
from hal.runtime.isolation import watchdog
from tests.fakes import ROOT, parse_model
from tests.runtime.flaky_plugin import (
    CRASH,
    HANG,
    HANG_WITH_GIL,
    LOSE_DEVICE,
    RAISE_ERROR,
    RETURN_PID,
    WAIT_FOR_CANCEL,
    FlakyPlugin,
    create_rows,
)
from tests.runtime.gated_plugin import NEG_MODEL, wait_until

slow = pytest.mark.slow


@pytest.fixture
def flaky(register, tmp_path):
    return register(FlakyPlugin(tmp_path))


@pytest.fixture
def losses():
    return []


@pytest.fixture
def compile_isolated(flaky, losses, tmp_path, monkeypatch):
    """A function that compiles in a child. Teardown checks for leaked processes and files."""
    (tmp_path / "tmp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "tmp"))
    initial_children = psutil.Process().children()

    def compile_model(source=NEG_MODEL, backends=("flaky",), **options):
        return hal.compile(
            source, backends=backends, isolate=True, on_device_lost=losses.append, **options
        )

    yield compile_model
    assert psutil.Process().children() == initial_children
    assert not list((tmp_path / "tmp").iterdir())


def assert_runs(compiled, **settings):
    np.testing.assert_array_equal(compiled.run(create_rows(1), **settings)["y"], create_rows(-1))


def get_child_pid(compiled):
    return int(compiled.run(create_rows(RETURN_PID))["y"][0, 0])


def has_exited(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    return True


def test_every_interface_works_and_the_driver_stays_in_the_child(compile_isolated, flaky, tmp_path):
    with compile_isolated() as compiled:
        assert compiled.plan.backends == ["flaky"]
        large = np.random.default_rng(0).random((300_000, 4), np.float32)
        first, second = compiled.run(large)["y"], compiled.submit(large + 1).result()["y"]
        np.testing.assert_array_equal(first, -large)
        np.testing.assert_array_equal(second, -(large + 1))
        assert compiled.run(create_rows(1), hints={"flaky": {"add": 3}})["y"][0, 0] == 2
        with pytest.raises(hal.OptionError, match="unknown flaky hint 'ad'"):
            compiled.run(create_rows(1), hints={"flaky": {"ad": 3}})
        with pytest.raises(hal.BackendError, match=r"'flaky' failed .*no result"):
            compiled.run(create_rows(RAISE_ERROR))

        x, y = create_rows(1), create_rows(0)
        bound = compiled.bind(x, y)
        x[:] = 5
        bound()
        np.testing.assert_array_equal(y, create_rows(-5))
        stream = compiled.stream({"y": "x"})
        stream.run({"x": create_rows(2)})
        np.testing.assert_array_equal(stream.run({})["y"], create_rows(2))
        assert [part.backend for part in compiled.profile(x).partitions] == ["flaky"]
        compiled.save(tmp_path / "saved.hal")
        assert len(set(flaky.get_pids("run"))) == 1
    with pytest.raises(hal.HalError, match="closed"):
        compiled.run(x)
    with hal.load_compiled(tmp_path / "saved.hal", isolate=True, cache=False) as loaded:
        assert_runs(loaded)
    with pickle.loads(pickle.dumps(compiled)) as copied:
        assert get_child_pid(copied) != os.getpid()
    assert len(flaky.get_pids("compile")) == 1
    assert not list_plugins()[-1].is_open


@slow
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux releases the pages")
def test_a_models_weights_do_not_stay_in_shared_memory(compile_isolated):
    proto = parse_model(
        "f (float[N] x) => (float[N] y) { y = Add(x, w) }", w=np.ones(10**6, np.float32)
    )
    with compile_isolated(proto, ["cpu"]) as compiled:
        assert (
            os.fstat(get_runner(compiled).engine._worker._channel._memory_file.fileno()).st_blocks
            == 0
        )


def test_each_kind_of_loss_is_an_error_and_the_next_call_works(compile_isolated, flaky, losses):
    def crash_child():
        with pytest.raises(hal.DeviceLostError, match=r"(?s)'flaky'.*SIGSEGV.*bad DMA address"):
            compiled.run(create_rows(CRASH))

    def hang_child():
        with pytest.raises(hal.DeadlineError):
            compiled.run(create_rows(HANG_WITH_GIL), timeout=0.1)

    def kill_child():
        os.kill(pid, signal.SIGKILL)
        with pytest.raises(hal.DeviceLostError, match="SIGKILL"):
            compiled.submit(create_rows(1)).result()

    def unplug_device():
        with pytest.raises(hal.DeviceLostError, match="unplugged"):
            compiled.run(create_rows(LOSE_DEVICE))

    with compile_isolated(
        parse_model("f (float[N, 4] x) => (float[N, 4] y) { y = Neg(x) }"), cache=False
    ) as compiled:
        for count, inject_fault in enumerate(
            (crash_child, hang_child, kill_child, unplug_device), 1
        ):
            pid = get_child_pid(compiled)
            inject_fault()
            wait_until(lambda: len(losses) == count)  # noqa: B023
            assert has_exited(pid)
            assert_runs(compiled)
    assert all(isinstance(error, hal.DeviceLostError) for error in losses)
    assert len(flaky.get_pids("compile")) == 1
    assert hal.get_backend("flaky").status == "available"


@slow
def test_a_run_that_honors_cancellation_keeps_its_child(
    compile_isolated, flaky, losses, monkeypatch
):
    monkeypatch.setattr(watchdog, "GRACE_SECONDS", 10)
    with compile_isolated() as compiled:
        pid = get_child_pid(compiled)
        with pytest.raises(hal.DeadlineError):
            compiled.run(create_rows(WAIT_FOR_CANCEL), timeout=0.05)
        future = compiled.submit(create_rows(WAIT_FOR_CANCEL))
        wait_until(lambda: len(flaky.get_pids("run")) == 3)
        assert hal.get_backend("flaky").status == "busy"
        future.stop()
        assert (get_child_pid(compiled), losses) == (pid, [])


@slow
def test_a_stopped_process_counts_as_hung_but_a_restart_does_not(compile_isolated, losses):
    with compile_isolated() as compiled:
        os.kill(get_child_pid(compiled), signal.SIGSTOP)
        while not (losses or get_runner(compiled).engine.busy):  # one may expire in the queue
            with pytest.raises(hal.DeadlineError):
                compiled.run(create_rows(1), timeout=0.005)
        wait_until(lambda: losses)
        for _ in range(4):
            with pytest.raises(hal.DeadlineError):
                compiled.run(create_rows(1), timeout=0.005)
        assert_runs(compiled, timeout=60)
    assert len(losses) == 1


@slow
def test_a_slow_first_run_after_a_restart_is_not_a_hang(compile_isolated, flaky, losses):
    def runs_within_timeout():
        with suppress(hal.DeadlineError):
            return compiled.run(create_rows(1), timeout=0.1)

    flaky.warm_up_seconds = 0.6
    with compile_isolated() as compiled:
        assert_runs(compiled)
        with pytest.raises(hal.DeviceLostError):
            compiled.run(create_rows(CRASH))
        wait_until(runs_within_timeout)
    assert len(losses) == 1


@slow
def test_compiling_a_new_shape_is_not_a_hang(compile_isolated, register, tmp_path, losses):
    register(FlakyPlugin(tmp_path, "static", dynamic_shapes=False))
    with compile_isolated(backends=["static"]) as compiled:
        assert_runs(compiled)
    with compile_isolated(backends=["static"]) as compiled:  # a warm child has yet to import onnx
        compiled.submit(create_rows(1)).result()
        with suppress(hal.DeadlineError):
            compiled.run(create_rows(1, row_count=2), timeout=0.02)
        assert compiled.run(create_rows(1, row_count=2))["y"].shape == (2, 4)
        assert compiled.plan.shapes == {"x": (2, 4)}
    assert losses == []


@slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
def test_a_child_that_freezes_while_compiling_is_replaced(
    compile_isolated, register, tmp_path, losses, monkeypatch
):
    monkeypatch.setattr(stall_detector, "STALL_SECONDS", 0.5)
    register(FlakyPlugin(tmp_path, "static", dynamic_shapes=False))
    with compile_isolated(backends=["static"]) as compiled:
        assert_runs(compiled)
        (tmp_path / "compile").write_text("hang")
        with pytest.raises(hal.DeadlineError):
            compiled.run(create_rows(1, row_count=2), timeout=0.5)
        wait_until(lambda: losses)
        (tmp_path / "compile").unlink()
        assert compiled.run(create_rows(1, row_count=2))["y"].shape == (2, 4)


@slow
@pytest.mark.parametrize("fault", [CRASH, HANG])
def test_a_request_that_kills_its_batch_fails_alone(compile_isolated, flaky, fault):
    with compile_isolated(max_batch=8) as compiled:
        run_count = len(flaky.get_pids("run"))
        blocker = compiled.submit(create_rows(WAIT_FOR_CANCEL))
        wait_until(lambda: len(flaky.get_pids("run")) > run_count)
        valid_futures = [compiled.submit(create_rows(i)) for i in range(4)]
        faulty_future = compiled.submit(create_rows(fault), timeout=0.5 if fault == HANG else None)
        blocker.stop()
        assert isinstance(faulty_future.exception(), hal.DeviceLostError | hal.DeadlineError)
        assert [future.result()["y"][0, 0] for future in valid_futures] == [0, -1, -2, -3]


@slow
@pytest.mark.parametrize("stage", ["run", "open"])
def test_repeated_losses_take_only_the_failing_backend_offline(
    compile_isolated, flaky, losses, clock, stage
):
    proto = parse_model(
        "f (float[N, 4] x) => (float[N, 4] y) { a = Abs(x)  b = Neg(a)  y = Floor(b) }"
    )
    with compile_isolated(proto, ["flaky", "cpu"], hints={"flaky": {"add": 0}}) as compiled:
        assert compiled.plan.backends == ["cpu", "flaky"]
        (flaky.directory / stage).touch()
        for _ in range(3):
            with pytest.raises(hal.DeviceLostError, match="'flaky' was lost"):
                compiled.run(create_rows(CRASH))
        with pytest.warns(hal.HalWarning, match=r"'flaky'.*3 times in a row"):
            assert_runs(compiled)
        assert (compiled.plan.backends, len(losses)) == (["cpu"], 3)
        (flaky.directory / stage).unlink()
        assert hal.get_backend("flaky").status == "offline"
        assert hal.get_backend("cpu").status == "available"
        clock.now += 61
        with pytest.warns(hal.HalWarning, match="'flaky' is back"):
            assert_runs(compiled)
        assert compiled.plan.backends == ["cpu", "flaky"]


@slow
def test_every_call_retries_the_only_backend(compile_isolated, flaky):
    with (
        compile_isolated() as compiled,
        pytest.warns(hal.HalWarning, match="each call tries again"),
    ):
        for _ in range(4):
            with pytest.raises(hal.DeviceLostError):
                compiled.run(create_rows(CRASH))
        assert hal.get_backend("flaky").status == "offline"
        assert_runs(compiled)
    assert hal.get_backend("flaky").status == "available"


@slow
def test_a_crash_while_compiling_is_an_error_or_a_warned_fallback(compile_isolated, flaky, losses):
    (flaky.directory / "compile").touch()
    with pytest.raises(hal.DeviceLostError, match=r"plugin 'flaky' was lost.*SIGSEGV"):
        compile_isolated()
    with pytest.warns(hal.HalWarning, match=r"without flaky.*SIGSEGV"):
        compiled = compile_isolated(backends=["flaky", "cpu"])
    with compiled:
        assert_runs(compiled)
    assert len(losses) == 2
    with pytest.raises(hal.OptionError, match="no backend 'flakey'"):
        compile_isolated(backends=["flakey"])


@slow
def test_compile_timeout_limits_a_driver_that_hangs_while_opening(compile_isolated, flaky):
    (flaky.directory / "open").write_text("hang")
    with pytest.raises(hal.DeadlineError, match="did not respond"):
        compile_isolated(compile_timeout=2)


@slow
@pytest.mark.parametrize("cancel", [True, False])
def test_close_ends_a_hung_child(compile_isolated, flaky, losses, monkeypatch, cancel):
    monkeypatch.setattr(watchdog, "SHUTDOWN_TIMEOUT_SECONDS", 100 if cancel else 0.1)
    compiled = compile_isolated()
    futures = [compiled.submit(create_rows(HANG)) for _ in range(3)]
    wait_until(lambda: flaky.get_pids("run"))
    compiled.close(cancel=cancel)
    assert not concurrent.futures.wait(futures, timeout=0).not_done
    assert (len(flaky.get_pids("run")), losses) == (1, [])


@slow
def test_threads_get_their_own_results_and_garbage_collection_ends_the_child(compile_isolated):
    with concurrent.futures.ThreadPoolExecutor(1) as short_lived:
        compiled = short_lived.submit(compile_isolated).result()
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        results = list(pool.map(compiled.run, [create_rows(-i, 1 + i % 500) for i in range(400)]))
    assert all((result["y"] == i).all() for i, result in enumerate(results))
    del compiled
    gc.collect()


def test_a_fork_gets_a_child_of_its_own(compile_isolated):
    with compile_isolated() as compiled, warnings.catch_warnings(action="ignore"):
        first = get_child_pid(compiled)
        if (pid := os.fork()) == 0:
            try:
                has_own_child = get_child_pid(compiled) != first
                compiled.close()
                os._exit(0 if has_own_child else 1)
            finally:
                os._exit(2)
        assert os.waitpid(pid, 0)[1] == 0
        assert get_child_pid(compiled) == first


SCRIPT = """
import ctypes, os, sys, hal
from hal.plugin import Backend, Compiler, Device, Executor, hookimpl

class ScriptBackend(Backend):
    def check(self, op): return None
class EmptyCompiler(Compiler):
    def compile(self, graph, context): pass
class HangingExecutor(Executor):
    def run(self, inputs):
        print(os.getpid(), flush=True)
        ctypes.PyDLL(None).sleep(60)

@hookimpl
def hal_devices(): return [Device(name="script")]
@hookimpl
def hal_create_backend(device): return ScriptBackend(device)
@hookimpl
def hal_create_compiler(): return EmptyCompiler()
@hookimpl
def hal_create_executor(): return HangingExecutor()

print("started", flush=True)
hal.register(sys.modules[__name__], "script")
hal.compile(sys.argv[1], backends=["script"], isolate=True).run([[1.0] * 4])
"""


@slow
def test_a_script_without_a_main_guard_works_and_its_child_dies_with_it(tmp_path):
    (tmp_path / "app.py").write_text(SCRIPT)
    (tmp_path / "m.onnx").write_bytes(NEG_MODEL)
    command = [sys.executable, tmp_path / "app.py", tmp_path / "m.onnx"]
    env = os.environ | {"TMPDIR": str(tmp_path)}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, cwd=ROOT, env=env) as app:
        try:
            assert app.stdout.readline() == "started\n"
            child = int(app.stdout.readline())
        finally:
            app.kill()
    wait_until(lambda: has_exited(child))


def test_a_request_to_a_dead_child_can_be_garbage_collected():
    """The traceback of the failed send holds the input's buffer. A regression crashes Python."""
    script = f"""
import contextlib, gc, numpy, hal
from hal.runtime.compiled_model import get_runner
with hal.compile({NEG_MODEL!r}, backends=["cpu"], isolate=True) as compiled:
    x = numpy.ones((1024, 4), numpy.float32)
    for _ in range(2):
        process = get_runner(compiled).engine._worker._child.process
        process.kill()
        process.wait()
        with contextlib.suppress(hal.DeviceLostError):
            compiled.submit(x).result()
        compiled.run(x)
        gc.collect()
"""
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=60)
    assert (process.returncode, process.stderr) == (0, b"")


@slow
@pytest.mark.parametrize("change", ["delete", "overwrite"])
@pytest.mark.parametrize("kind", ["saved", "onnx", "external_weights"])
def test_the_child_restarts_after_its_files_change(tmp_path, cache_dir, monkeypatch, kind, change):
    monkeypatch.setattr("hal.formats.loading._MAX_RETAINED_BYTES", 0)
    weights = np.arange(1024, dtype=np.float32)
    proto = parse_model("f (float[1] x) => (float[1024] y) { y = Add(x, w) }", w=weights)
    path = tmp_path / "deployed" / "model"
    path.parent.mkdir()
    if kind == "saved":
        with hal.compile(proto, backends=["cpu"]) as compiled:
            compiled.save(path)
    else:
        onnx.save(proto, path, save_as_external_data=kind == "external_weights")
    open_model = hal.load_compiled if kind == "saved" else hal.compile
    with open_model(path, backends=["cpu"], isolate=True) as compiled:
        for file in list(path.parent.iterdir()):
            file.unlink() if change == "delete" else file.write_bytes(b"overwritten")
        shutil.rmtree(cache_dir)
        psutil.Process(get_runner(compiled).engine._worker.pid).kill()
        with pytest.raises(hal.DeviceLostError):
            compiled.run([1.0])
        np.testing.assert_array_equal(compiled.run([1.0])["y"], weights + 1)
