"""Raises KeyboardInterrupt at every point of a call at which CPython can run a signal handler."""

import asyncio
import itertools
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import pytest

import hal
from hal.runtime.scheduling import backlog, device_queue
from tests.runtime.flaky_plugin import FlakyPlugin, create_rows
from tests.runtime.gated_plugin import NEG_MODEL, GatedPlugin

TIMEOUT = 20
# An interrupt inside a weak reference's callback is reported and not raised.
pytestmark = pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")


def call_with_interrupt(function, index, error_type=KeyboardInterrupt):
    """Raise at the `index`th function entry or C call return. Return whether it was reached."""
    counter = itertools.count()

    def raise_at_index(frame, event, argument):
        if event in ("call", "c_return") and next(counter) == index:
            raise error_type

    with suppress(error_type):
        try:
            sys.setprofile(raise_at_index)
            function()
        finally:
            sys.setprofile(None)
    return next(counter) > index


def call_on_other_thread(function):
    """A reentrant lock that this thread has leaked blocks only other threads."""
    pool = ThreadPoolExecutor(1)
    future = pool.submit(function)
    pool.shutdown(wait=False)
    return future.result(TIMEOUT)


def assert_serves_requests(compiled):
    outputs = call_on_other_thread(lambda: compiled.run(create_rows(2), timeout=TIMEOUT))
    np.testing.assert_array_equal(outputs["y"], create_rows(-2))


def run_coroutine_to_first_await(compiled):
    """Drive the coroutine directly, because the event loop itself is not safe to interrupt."""
    coroutine = compiled.run_async(create_rows(1), timeout=TIMEOUT)
    try:
        coroutine.send(None)
    finally:
        coroutine.close()


CALLS = {
    "run": lambda compiled: compiled.run(create_rows(1)),
    "run_with_timeout": lambda compiled: compiled.run(create_rows(1), timeout=TIMEOUT),
    "result": lambda compiled: compiled.submit(create_rows(1), timeout=TIMEOUT).result(),
    "exception": lambda compiled: compiled.submit(create_rows(1)).exception(TIMEOUT),
    "callback": lambda compiled: compiled.submit(create_rows(1)).add_done_callback(repr),
    "stop": lambda compiled: compiled.submit(create_rows(1)).stop(),
    "run_async": run_coroutine_to_first_await,
    "stream": lambda compiled: compiled.stream().run(create_rows(1), timeout=TIMEOUT),
    "bind": lambda compiled: compiled.bind(create_rows(1), create_rows(0))(),
}


@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")
@pytest.mark.parametrize("idle_timeout", [0, 0.5])
@pytest.mark.parametrize("name", CALLS)
def test_a_model_serves_and_closes_after_an_interrupt(monkeypatch, name, idle_timeout):
    monkeypatch.setattr(
        device_queue, "_IDLE_TIMEOUT_SECONDS", idle_timeout
    )  # 0: each call starts threads
    compiled = hal.compile(NEG_MODEL, backends=["cpu"], max_batch=4)

    async def interrupt_everywhere():
        CALLS[name](compiled)
        for index in itertools.count():
            if not call_with_interrupt(lambda: CALLS[name](compiled), index):
                return index
            assert_serves_requests(compiled)

    assert asyncio.run(interrupt_everywhere()) > 5
    call_on_other_thread(compiled.close)


def test_an_interrupted_cancel_admits_the_blocked_request(register, monkeypatch):
    monkeypatch.setattr(backlog, "MAX_REQUEST_COUNT", 1)
    gate = register(GatedPlugin())
    with hal.compile(NEG_MODEL, backends=["gate"]) as compiled, ThreadPoolExecutor(1) as pool:
        for index in itertools.count():
            gate.occupy_device(compiled, create_rows(0))
            waiting = compiled.submit(create_rows(1))
            blocked = pool.submit(compiled.run, create_rows(2), timeout=TIMEOUT)
            while waiting.queue._backlog.size < 2:
                threading.Event().wait(0.001)
            was_interrupted = call_with_interrupt(waiting.cancel, index)
            gate.release()
            np.testing.assert_array_equal(blocked.result(TIMEOUT)["y"], create_rows(-2))
            assert waiting.queue._backlog.size == 0
            if not was_interrupted:
                break


@pytest.mark.parametrize("cancel", [False, True])
def test_an_interrupted_close_can_be_repeated(register, cancel):
    register(GatedPlugin())
    for index in itertools.count():
        compiled = hal.compile(NEG_MODEL, backends=["gate"])
        futures = [compiled.submit(create_rows(value)) for value in range(2)]
        was_interrupted = call_with_interrupt(lambda: compiled.close(cancel=cancel), index)  # noqa: B023
        call_on_other_thread(compiled.close)
        assert all(future.done() for future in futures)
        if not was_interrupted:
            break


@pytest.mark.slow
@pytest.mark.parametrize("error_type", [KeyboardInterrupt, ZeroDivisionError])
def test_an_interrupted_isolated_run_does_not_leak_its_result_to_the_next(
    register, tmp_path, error_type
):
    """Most interrupts restart the child, so this samples the points in the middle of the call."""
    register(FlakyPlugin(tmp_path))
    with hal.compile(NEG_MODEL, backends=["flaky"], isolate=True) as compiled:
        compiled.run(create_rows(1))
        for index in itertools.chain(range(8), itertools.count(8, 17)):
            if not call_with_interrupt(lambda: compiled.run(create_rows(1)), index, error_type):
                break
            assert_serves_requests(compiled)
