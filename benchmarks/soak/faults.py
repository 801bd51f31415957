"""Kills and hangs an isolated driver while eight clients keep it busy."""

import gc
import os
import random
import signal
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import cycle, islice
from typing import Any

import numpy as np
import psutil

import hal
from benchmarks.soak import build_small_model, get_backend_names

CLIENT_COUNT = 8
REQUEST_TIMEOUT = 0.2
RECOVERY_TIMEOUT = 60
ROW_COUNTS = (1, 80)
"""80 rows are 5 kB: arrays from 4 kB up reach the child as out-of-band pickle buffers."""
FAULTS = {"cpu": ["SIGKILL", "SIGSTOP", "SIGSEGV"], "npu_sim": ["crash", "hang", "lost", "SIGSTOP"]}
"""A signal for the child, or the value of npu_sim's `fault` hint."""


def run_check(backend: str, count: int) -> dict[str, Any]:
    """Inject `count` faults, each after the model has recovered."""
    model = build_small_model(backend)
    rng = np.random.default_rng(0)
    feeds = [rng.standard_normal((rows, 16), np.float32) for rows in ROW_COUNTS * 32]
    with hal.compile(model, backends=get_backend_names(backend)) as local_model:
        expected = [local_model.run(x)["x2"] for x in feeds]
    client_outcomes = [Counter[str]() for _ in range(CLIENT_COUNT)]
    losses = threading.Semaphore(0)
    has_recovered, should_stop = threading.Event(), threading.Event()
    baseline = _count_resources()

    def run_client(outcomes: Counter[str]) -> None:
        for index in cycle(random.Random(id(outcomes)).sample(range(len(feeds)), len(feeds))):
            if should_stop.wait(0.002):
                return
            try:
                future = compiled.submit(feeds[index], timeout=REQUEST_TIMEOUT)
                output = future.result(RECOVERY_TIMEOUT)["x2"]
                is_correct = np.allclose(output, expected[index], 1e-5, 1e-5)
                outcomes["correct" if is_correct else "incorrect"] += 1
                has_recovered.set()
            except (hal.DeviceLostError, hal.DeadlineError):
                outcomes["failed"] += 1
            except TimeoutError:
                outcomes["unresolved"] += 1

    options = {
        "isolate": True,
        "max_batch": CLIENT_COUNT * max(ROW_COUNTS),
        "on_device_lost": lambda _: losses.release(),
    }
    with (
        hal.compile(model, backends=get_backend_names(backend), **options) as compiled,
        ThreadPoolExecutor(CLIENT_COUNT) as pool,
    ):
        clients = [pool.submit(run_client, outcomes) for outcomes in client_outcomes]
        try:
            for fault in islice(cycle(FAULTS[backend]), count):
                _inject_fault(fault, compiled, feeds[0], losses)
                compiled.run(feeds[0])
                gc.collect()  # frees the exceptions of the failed requests, with their frames
                has_recovered.clear()
                is_serving = has_recovered.wait(RECOVERY_TIMEOUT)
                if not is_serving or backend not in compiled.plan.backends:
                    raise RuntimeError(f"{backend} did not recover from {fault}")
        finally:
            should_stop.set()
        for future in clients:
            future.result()
        _kill_idle_child(compiled, max(feeds, key=len))
    time.sleep(1.5)  # idle threads end
    leaks = dict(Counter(_count_resources()) - Counter(baseline))
    total = sum(client_outcomes, Counter[str]())
    return {
        "backend": backend,
        "faults": count,
        **{name: total[name] for name in ("correct", "failed", "incorrect", "unresolved")},
        "leaked": leaks or "nothing",
        "ok": not (total["incorrect"] or total["unresolved"] or leaks),
    }


def _inject_fault(
    fault: str, compiled: hal.CompiledModel, x: Any, losses: threading.Semaphore
) -> None:
    if fault.startswith("SIG"):
        (child,) = psutil.Process().children()
        child.send_signal(signal.Signals[fault])
    else:
        future = compiled.submit(
            x, hints={"npu_sim": {"fault": fault}}, timeout=5 * REQUEST_TIMEOUT
        )
        if not isinstance(
            future.exception(RECOVERY_TIMEOUT), hal.DeviceLostError | hal.DeadlineError
        ):
            raise RuntimeError(f"the fault {fault!r} gave {future!r}")
    # npu_sim's hang ends when it is cancelled, so the child is not killed.
    if fault != "hang" and not losses.acquire(timeout=RECOVERY_TIMEOUT):
        raise RuntimeError(f"on_device_lost was not called after {fault}")


def _kill_idle_child(compiled: hal.CompiledModel, x: Any) -> None:
    """Send a request to a child that has exited, which fails in the send and not in the wait."""
    compiled.run(x)
    (child,) = psutil.Process().children()
    child.kill()
    while child.status() != psutil.STATUS_ZOMBIE or child.num_threads() > 1:
        time.sleep(0.01)
    with suppress(hal.DeviceLostError):
        compiled.submit(x).result(RECOVERY_TIMEOUT)
    compiled.run(x)
    gc.collect()


def _count_resources() -> dict[str, int]:
    gc.collect()
    process = psutil.Process()
    return {
        "processes": len(process.children(recursive=True)),
        "descriptors": process.num_fds(),
        "threads": threading.active_count(),
        "shared memory": sum("memfd:" in m.path for m in process.memory_maps(grouped=False)),
        "temporary files": len(os.listdir(tempfile.gettempdir())),
    }
