"""Times several callables interleaved in one run, so that machine noise affects them equally."""

import statistics
import time
from collections.abc import Callable, Mapping


def measure_interleaved(
    calls: Mapping[str, Callable[[], object]],
    *,
    rounds: int = 7,
    seconds: float = 0.15,
    pause: float = 0.1,
) -> dict[str, float]:
    """Return each callable's seconds per call: the median of `rounds` batches.

    A batch lasts about `seconds`. Sleeping for `pause` seconds before it lets the previous
    callable's worker threads stop spinning.
    """
    call_counts = {}
    for name, call in calls.items():
        call()
        call_counts[name] = max(1, min(round(seconds / _measure_batch(call, 2)), 50_000))
    samples: dict[str, list[float]] = {name: [] for name in calls}
    for round_index in range(rounds):
        for name in reversed(list(calls)) if round_index % 2 else calls:
            time.sleep(pause)
            calls[name]()
            samples[name].append(_measure_batch(calls[name], call_counts[name]))
    return {name: statistics.median(times) for name, times in samples.items()}


def _measure_batch(call: Callable[[], object], count: int) -> float:
    started = time.perf_counter()
    for _ in range(count):
        call()
    return (time.perf_counter() - started) / count
