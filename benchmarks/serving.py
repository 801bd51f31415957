"""Throughput compared with threads on one ONNX Runtime session, and the overhead of isolation."""

import asyncio
import statistics
import threading
import time
from collections.abc import Callable
from itertools import product
from typing import Any

import numpy as np
import onnxruntime as ort
from tabulate import tabulate

import hal
from benchmarks.soak import build_mlp, build_small_model
from tests import real_models

CLIENT_COUNT = 32
ROUND_SECONDS = 0.6
ROUND_COUNT = 5
PAUSE_SECONDS = 0.2  # ONNX Runtime's threads spin after a run

Feed = dict[str, Any]


def measure_threads(call: Callable[[Feed], Any], feeds: list[Feed]) -> tuple[float, list[Any]]:
    """Return the requests per second with one thread per feed, and each thread's last result."""
    counts, results = [0] * len(feeds), [None] * len(feeds)
    start_event = threading.Event()

    def run_client(index: int) -> None:
        start_event.wait()
        while time.perf_counter() < start_time + ROUND_SECONDS or not counts[index]:
            results[index] = call(feeds[index])
            counts[index] += 1

    clients = [threading.Thread(target=run_client, args=(i,)) for i in range(len(feeds))]
    for thread in clients:
        thread.start()
    start_time = time.perf_counter()
    start_event.set()
    for thread in clients:
        thread.join()
    return sum(counts) / (time.perf_counter() - start_time), results


def measure_tasks(compiled: hal.CompiledModel, feeds: list[Feed]) -> tuple[float, list[Any]]:
    """Like `measure_threads`, with asyncio tasks."""
    count, start_time = 0, time.perf_counter()

    async def run_client(feed: Feed) -> Any:
        nonlocal count
        while True:
            result = await compiled.run_async(feed)
            count += 1
            if time.perf_counter() > start_time + ROUND_SECONDS:
                return list(result.values())

    async def run_clients() -> list[Any]:
        return await asyncio.gather(*map(run_client, feeds))

    results = asyncio.run(run_clients())
    return count / (time.perf_counter() - start_time), results


def compare_throughput(name: str, model: bytes | str, feeds: list[Feed]) -> list[tuple[str, ...]]:
    """Return a table row for `submit` and one for `run_async`."""
    session = ort.InferenceSession(model)
    expected = [session.run(None, feed) for feed in feeds]
    with hal.compile(model, backends=["cpu"], max_batch=CLIENT_COUNT) as compiled:
        benchmarks = {
            "peer": lambda: measure_threads(lambda feed: session.run(None, feed), feeds),
            "submit": lambda: measure_threads(
                lambda f: list(compiled.submit(f).result().values()), feeds
            ),
            "run_async": lambda: measure_tasks(compiled, feeds),
        }
        rates: dict[str, list[float]] = {interface: [] for interface in benchmarks}
        errors = dict.fromkeys(benchmarks, 0.0)
        for _, interface in product(range(ROUND_COUNT), benchmarks):
            time.sleep(PAUSE_SECONDS)
            rate, results = benchmarks[interface]()
            rates[interface].append(rate)
            for actual, reference in zip(results, expected, strict=True):
                error = abs(actual[0] - reference[0]).max() / abs(reference[0]).max()
                errors[interface] = max(errors[interface], error)
    if max(errors.values()) > 1e-4:
        raise SystemExit(f"{name}: the results differ: {errors}")
    peer = statistics.median(rates.pop("peer"))
    rows: list[tuple[str, ...]] = []
    for interface, values in rates.items():
        rate = statistics.median(values)
        figures = f"{peer:,.0f}", f"{rate:,.0f}", f"{rate / peer:.2f}x", f"{errors[interface]:.0e}"
        rows.append((name, interface, *figures))
    return rows


def measure_isolation(name: str, model: bytes | str, feed: Feed, run_count: int) -> tuple[str, ...]:
    """Return a table row with the median time of consecutive runs, local and isolated."""
    with (
        hal.compile(model, backends=["cpu"]) as local,
        hal.compile(model, backends=["cpu"], isolate=True) as isolated,
    ):
        times: dict[hal.CompiledModel, list[float]] = {local: [], isolated: []}
        for _, compiled in product(range(4 * ROUND_COUNT), times):
            compiled.run(feed)
            for _ in range(run_count):
                start_time = time.perf_counter()
                compiled.run(feed)
                times[compiled].append(time.perf_counter() - start_time)
        np.testing.assert_equal(isolated.run(feed), local.run(feed))
    local_time, isolated_time = (statistics.median(values) * 1e6 for values in times.values())
    overhead, ratio = f"{isolated_time - local_time:,.0f}", f"{isolated_time / local_time:.3f}x"
    return name, f"{local_time:,.1f}", f"{isolated_time:,.1f}", overhead, ratio


def main() -> None:
    """Print both tables."""
    minilm, resnet = (str(real_models.get_model_path(name)) for name in ("minilm", "resnet18"))
    rng = np.random.default_rng(0)
    vectors = [{"x0": rng.standard_normal((1, 1024), np.float32)} for _ in range(CLIENT_COUNT)]
    batch = real_models.create_inputs("minilm", CLIENT_COUNT, 12)
    texts = [{name: value[i : i + 1] for name, value in batch.items()} for i in range(CLIENT_COUNT)]
    rows = compare_throughput("MLP, 4 x 1024", build_mlp(1024, 4).SerializeToString(), vectors)
    rows += compare_throughput("MiniLM, 12 tokens", minilm, texts)
    headers = [f"{CLIENT_COUNT} clients", "interface", "ONNX Runtime, req/s", "nnhal, req/s"]
    headers += ["ratio", "max relative error"]
    print(tabulate(rows, headers, "github", disable_numparse=True), end="\n\n")
    small_feed = {"x0": np.ones((1, 16), np.float32)}
    rows = [
        measure_isolation("MLP, 2 x 16", build_small_model("cpu"), small_feed, 300),
        measure_isolation("ResNet-18", resnet, real_models.create_inputs("resnet18"), 10),
    ]
    headers = ["model", "in process, us", "isolated, us", "overhead, us", "ratio"]
    print(tabulate(rows, headers, "github", disable_numparse=True))


if __name__ == "__main__":
    main()
