"""A child process that is forked while another thread is inside the library."""

import multiprocessing
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest

import hal
from hal.fork import create_fork_safe_lock
from hal.registry.loading import InstalledPlugin
from tests.runtime.flaky_plugin import create_rows
from tests.runtime.gated_plugin import NEG_MODEL, GatedPlugin

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


def assert_succeeds_in_child(function):
    child = multiprocessing.get_context("fork").Process(target=function)
    child.start()
    child.join(20)
    exit_code = child.exitcode
    child.kill()
    child.join()
    assert exit_code == 0


@contextmanager
def block_other_thread(gate, function):
    """Keep another thread inside the backend, in a call of `function`."""
    entered, released = threading.Event(), threading.Event()

    def block_once(inputs):
        if not entered.is_set():
            entered.set()
            assert released.wait(60)

    gate.on_run = block_once
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(function)
        assert entered.wait(20)
        try:
            yield
        finally:
            released.set()
        future.result()


@pytest.mark.parametrize("timeout", [None, 60])
def test_a_stream_continues_from_its_last_complete_run(register, timeout):
    gate = register(GatedPlugin())
    with hal.compile(NEG_MODEL, backends=["gate"]) as compiled:
        stream = compiled.stream({"y": "x"})
        stream.run({"x": create_rows(3)})

        def continue_stream():
            np.testing.assert_array_equal(stream.run({}, timeout=timeout)["y"], create_rows(3))
            stream.close()
            compiled.close()

        with block_other_thread(gate, lambda: stream.run({}, timeout=timeout)):
            assert_succeeds_in_child(continue_stream)


def test_a_bound_call_runs(register):
    gate, output = register(GatedPlugin()), create_rows(0)
    with hal.compile(NEG_MODEL, backends=["gate"]) as compiled:
        call = compiled.bind(create_rows(1), output)

        def run_bound_call():
            call()
            np.testing.assert_array_equal(output, create_rows(-1))

        with block_other_thread(gate, call):
            assert_succeeds_in_child(run_bound_call)


def test_inherited_futures_fail_without_their_callbacks(register):
    gate, calls = register(GatedPlugin()), []
    with hal.compile(NEG_MODEL, backends=["gate"]) as compiled:
        futures = [gate.occupy_device(compiled, create_rows(0)), compiled.submit(create_rows(1))]
        futures[1].add_done_callback(calls.append)

        def wait_for_futures():
            assert all("parent process" in str(future.exception()) for future in futures)
            assert not calls

        assert_succeeds_in_child(wait_for_futures)
        gate.release()
    np.testing.assert_array_equal(futures[1].result()["y"], create_rows(-1))


def test_only_the_locks_of_other_threads_are_released():
    own_lock, other_lock = create_fork_safe_lock(), create_fork_safe_lock()
    property_lock = getattr(vars(InstalledPlugin)["fingerprint"], "lock", other_lock)  # Python 3.11

    def use_locks():
        own_lock.release()
        assert other_lock.acquire(blocking=False)
        assert property_lock.acquire(blocking=False)

    with ThreadPoolExecutor(1) as pool, own_lock:
        list(pool.map(lambda lock: lock.acquire(), [other_lock, property_lock]))
        try:
            assert_succeeds_in_child(use_locks)
        finally:
            list(pool.map(lambda lock: lock.release(), [other_lock, property_lock]))
