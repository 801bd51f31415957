"""Times a model on a backend in a new process, which isolates its start-up time and peak memory."""

from __future__ import annotations

import sys
import time
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

import hal
from hal.descriptors import FrozenModel
from hal.ipc.worker import Worker
from hal.runtime.saved import compile_file

_MIN_RUN_COUNT = 3


class BenchmarkResult(FrozenModel):
    """One backend's measurements in seconds and bytes, or the `error` that prevented them."""

    backend: str
    ran_on: list[str] = []
    simulated: bool = False
    first_result: float | None = None
    """The time to load, compile and run once. An existing cache entry is used."""
    p50: float | None = None
    p99: float | None = None
    runs: int = 0
    peak_memory: int | None = None
    """The peak resident size of the process."""
    error: str | None = None


@dataclass(frozen=True)
class BenchmarkJob:
    """A model and its inputs, to be run `run_count` times or, if that is None, for `seconds`."""

    model_path: Path
    signature: str | None
    inputs: Any
    seconds: float
    run_count: int | None


def run_benchmark(job: BenchmarkJob, options: Mapping[str, Any]) -> BenchmarkResult:
    """Run `job` in a worker process. The result is named for the first of `options["backends"]`."""
    try:
        with Worker(_BenchmarkServer) as worker:
            result: BenchmarkResult = worker.call("run", job, options)
            return result
    except (hal.UnsupportedError, hal.BackendError) as error:
        return BenchmarkResult(backend=options["backends"][0], error=str(error))


class _BenchmarkServer:
    """The object that the worker process hosts."""

    def run(self, job: BenchmarkJob, options: Mapping[str, Any]) -> BenchmarkResult:
        warnings.simplefilter("ignore", hal.HalWarning)
        start_time = time.perf_counter()
        with compile_file(job.model_path, options, job.signature) as compiled:
            compiled.run(job.inputs)
            first_result_seconds = time.perf_counter() - start_time
            durations: list[float] = []
            deadline = time.perf_counter() + (0 if job.run_count else job.seconds)
            while (
                len(durations) < (job.run_count or _MIN_RUN_COUNT) or time.perf_counter() < deadline
            ):
                start_time = time.perf_counter()
                compiled.run(job.inputs)
                durations.append(time.perf_counter() - start_time)
            backends = compiled.plan.backends
        p50, p99 = np.percentile(durations, [50, 99])
        return BenchmarkResult(
            backend=options["backends"][0],
            ran_on=backends,
            simulated=any(hal.get_backend(name).device.simulated for name in backends),
            first_result=first_result_seconds,
            p50=p50,
            p99=p99,
            runs=len(durations),
            peak_memory=_get_peak_memory(),
        )


def _get_peak_memory() -> int:
    if sys.platform == "linux":  # ru_maxrss would include the parent's size at the fork.
        status = Path("/proc/self/status").read_text()
        return int(status.split("VmHWM:")[1].split()[0]) * 1024
    elif sys.platform == "win32":
        import psutil

        return int(psutil.Process().memory_info().peak_wset)
    else:
        import resource

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
