"""Checks that resident memory does not grow over many runs, compilations and input shapes."""

import ctypes
import gc
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import psutil

import hal
from benchmarks.soak import build_small_model, get_backend_names

MAX_GROWTH_BYTES = 1 << 20
"""The limit on the total growth over the last four fifths of the steps."""


def run_check(
    backend: str, isolate: bool, run_count: int, compile_count: int, shape_count: int
) -> dict[str, Any]:
    """Report the growth in MB over the last four fifths of each phase, children included."""
    model, x = build_small_model(backend), np.ones((shape_count, 16), np.float32)
    options = {"backends": get_backend_names(backend), "isolate": isolate}

    def compile_and_close(step: int) -> None:
        with hal.compile(model, cache=bool(step % 2), **options) as new_model:
            new_model.run(x[:1])

    with hal.compile(model, **options) as compiled:
        calls = [compiled.run, compiled.run, compiled.run, lambda x: compiled.run(x, timeout=600)]
        growth = {
            "runs": _measure_growth(run_count, lambda step: calls[step % len(calls)](x[:1])),
            "compiles": _measure_growth(compile_count, compile_and_close),
            # The sizes are shuffled, so that larger tensors do not look like a leak.
            "shapes": _measure_growth(
                shape_count, lambda step: compiled.run(x[: shape_count - step * 617 % shape_count])
            ),
        }
        if backend not in compiled.plan.backends:
            raise RuntimeError(f"the model did not run on {backend}")
    row: dict[str, Any] = {"backend": backend + ", isolated" * isolate}
    for count, (name, fifths) in zip(
        (run_count, compile_count, shape_count), growth.items(), strict=True
    ):
        row[name] = f"{count:,}: " + " ".join(f"{size / 1e6:+.1f}" for size in fifths)
    return row | {"ok": all(sum(fifths) < MAX_GROWTH_BYTES for fifths in growth.values())}


def _measure_growth(count: int, step: Callable[[int], object]) -> list[int]:
    """Return the growth in each fifth of `count` steps, except the first, in which caches fill."""
    sizes: list[int] = []
    for fifth in np.array_split(np.arange(count), 5):
        for index in fifth.tolist():
            step(index)
        if not sizes:
            _resize_intern_table()
        sizes.append(_measure_resident_bytes())
    return np.diff(sizes).tolist()


def _resize_intern_table() -> None:
    """Force the resizes of the interned-string table, which pathlib's names would trigger later.

    The first one or two allocate 2 to 4 MB, which would look like a leak.
    """
    for index in range(600_000):
        sys.intern(f"name {index}")


def _measure_resident_bytes() -> int:
    """Return the RSS after releasing free pages, which a leak could otherwise fill unnoticed."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    parent = psutil.Process()
    return sum(process.memory_info().rss for process in (parent, *parent.children()))
