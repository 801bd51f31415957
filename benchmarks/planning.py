"""The cost of partitioning: overhead per partition boundary, and how planning time scales."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import onnx

import hal
from benchmarks.timing import measure_interleaved
from hal.plugin import Backend, Compiler, Device, Executor, hookimpl


class NoOpBackend(Backend, Compiler, Executor):
    """Accepts the operator that it is named after and does no work, so only overhead is timed."""

    def check(self, op: Any) -> str | None:
        return None if op.type == self.name else f"it runs only {self.name}"

    def compile(self, graph: Any, context: Any) -> None:
        pass

    def run(self, inputs: Sequence[Any]) -> Sequence[Any]:
        return inputs[:1]


class NoOpPlugin:
    @hookimpl
    def hal_devices(self) -> list[Device]:
        return [Device(name=name, simulated=True) for name in ("Neg", "Add")]

    @hookimpl
    def hal_create_backend(self, device: Device) -> Backend:
        return NoOpBackend(device)

    @hookimpl
    def hal_create_compiler(self, backend: NoOpBackend) -> Compiler:
        return backend

    @hookimpl
    def hal_create_executor(self, backend: NoOpBackend) -> Executor:
        return backend


def build_alternating_model(node_count: int) -> hal.Model:
    """Return alternating Neg and Add nodes with skip connections, so each node is a partition."""
    lines = (
        f"v{i + 1} = " + (f"Add(v{i}, v{i - 1})" if i % 2 else f"Neg(v{i})")
        for i in range(node_count)
    )
    graph = f"g (float[4] v0) => (float[4] v{node_count}) {{ {' '.join(lines)} }}"
    return hal.load(onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21]> {graph}'))


def main() -> None:
    hal.register(NoOpPlugin())
    x = np.zeros(4, np.float32)
    runs = {
        n: hal.compile(build_alternating_model(n), backends="Neg,Add", cache=False).run
        for n in (2, 102)
    }
    times = measure_interleaved({str(n): partial(run, x) for n, run in runs.items()}, pause=0)
    print("| Measure | Result |\n|---|---|")
    print(f"| Overhead per partition boundary | {(times['102'] - times['2']) * 1e4:.1f} us |")
    for backends in ("Neg,cpu", "cpu"):
        calls = {
            str(n): partial(hal.explain, build_alternating_model(n), backends=backends)
            for n in (1000, 10_000)
        }
        small_seconds, large_seconds = measure_interleaved(
            calls, rounds=5, seconds=1, pause=0
        ).values()
        placement = "on cpu" if backends == "cpu" else "each a partition"
        ratio = large_seconds / small_seconds
        result = f"{small_seconds * 1e3:.0f} ms, {large_seconds * 1e3:.0f} ms: {ratio:.1f}x"
        print(f"| Planning 1,000 and 10,000 nodes, {placement} | {result} |")


if __name__ == "__main__":
    main()
