"""Eight processes compile into one cache, and are killed at random."""

import mmap
import os
import random
import signal
import time
import traceback
from itertools import count
from typing import Any

import numpy as np
import onnx
import psutil

import hal
from benchmarks.soak import build_mlp

PROCESS_COUNT = 8
MODEL_COUNT = 24
WIDTH = 192
CACHE_LIMIT = "3MB"
"""It holds about a third of the models, so hits, writes and evictions all occur."""

_CORRECT, _INCORRECT, _FAILED = range(3)


def run_check(kill_count: int) -> dict[str, Any]:
    """The models differ only in their weights, so a wrong cache entry gives a wrong result."""
    os.environ["HAL_CACHE_LIMIT"] = CACHE_LIMIT
    x = np.random.default_rng(0).standard_normal((2, WIDTH), np.float32)
    protos = [build_mlp(WIDTH, 2, seed) for seed in range(MODEL_COUNT)]
    cases = [(proto.SerializeToString(), _compute_expected(proto, x)) for proto in protos]
    outcome_counts = np.ndarray((PROCESS_COUNT + 1, 3), np.int64, mmap.mmap(-1, 4096))

    def compile_and_run(index: int, slot: int) -> None:
        model, expected = cases[index]
        try:
            with hal.compile(model, backends=["cpu"], threads=1) as compiled:
                is_correct = np.allclose(compiled.run(x)["x2"], expected, 1e-4, 1e-4)
            outcome_counts[slot, _CORRECT if is_correct else _INCORRECT] += 1
        except Exception:
            traceback.print_exc()
            outcome_counts[slot, _FAILED] += 1

    seeds = count()

    def start_process(slot: int) -> int:
        rng = random.Random(next(seeds))
        if (pid := os.fork()) == 0:
            try:
                while True:
                    compile_and_run(rng.randrange(MODEL_COUNT), slot)
            finally:
                os._exit(1)
        return pid

    compile_and_run(0, PROCESS_COUNT)  # so that the forked processes inherit the imports
    rng, writing_count, crash_count = random.Random(0), 0, 0
    pids = [start_process(slot) for slot in range(PROCESS_COUNT)]
    try:
        for _ in range(kill_count):
            time.sleep(rng.uniform(0, 0.1))
            slot = rng.randrange(PROCESS_COUNT)
            os.kill(pids[slot], signal.SIGSTOP)
            writing_count += any(
                f.path.endswith(".lock") for f in psutil.Process(pids[slot]).open_files()
            )
            crash_count += not _kill_process(pids[slot])
            pids[slot] = start_process(slot)
    finally:
        crash_count += sum(not _kill_process(pid) for pid in pids)
    for index in range(MODEL_COUNT):
        compile_and_run(index, PROCESS_COUNT)
    correct_count, incorrect_count, error_count = outcome_counts.sum(0).tolist()
    return {
        "processes": PROCESS_COUNT,
        "kills": kill_count,
        "kills while writing": writing_count,
        "correct": correct_count,
        "incorrect": incorrect_count,
        "errors and crashes": error_count + crash_count,
        "ok": not (incorrect_count or error_count or crash_count) and writing_count > 0,
    }


def _kill_process(pid: int) -> bool:
    """Return False if the process had already exited for another reason."""
    os.kill(pid, signal.SIGKILL)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == -signal.SIGKILL


def _compute_expected(proto: onnx.ModelProto, x: Any) -> Any:
    w0, b0, w1, b1 = map(onnx.numpy_helper.to_array, proto.graph.initializer)
    return np.maximum(np.maximum(x @ w0 + b0, 0) @ w1 + b1, 0)
