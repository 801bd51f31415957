"""Runs the float model to collect statistics, and quantized models to measure their error."""

from __future__ import annotations

import math
import random
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from hal.descriptors import is_float
from hal.graph.model import Model
from hal.graph.traversal import get_name
from hal.registry.discovery import find_backend
from hal.runtime.compiled_model import CompiledModel, compile
from hal.tools.quantize import layers
from hal.tools.quantize.histogram import ChannelStatistics, Histogram, Histograms
from hal.tools.quantize.report import OutputError
from hal.tools.quantize.samples import Feed

ReferenceRun = tuple[Feed, dict[str, Any]]
"""The inputs of one run, and the float model's outputs for them."""

_MIN_REFERENCE_RUNS, _MAX_REFERENCE_RUNS, _MAX_REFERENCE_BYTES = 8, 64, 1 << 28


def compile_for_cpu(model: ir.Model) -> CompiledModel:
    """Compile `model` for the CPU, so that results do not depend on the installed accelerators."""
    backends = [name for name in ("cpu", "reference") if find_backend(name, name)]
    return compile(Model.from_ir(model), backends=backends, cache=False)


def calibrate_model(
    model: ir.Model, values: Sequence[ir.Value], feeds: Iterable[Feed], output_names: Sequence[str]
) -> tuple[Histograms, list[ReferenceRun]]:
    """Run `feeds`, and return a histogram of each of `values` and a random subset of the runs."""
    histograms = {get_name(value): Histogram() for value in values}
    instrumented = model.clone()
    observed = (v for node in instrumented.graph for v in node.outputs if v.name in histograms)
    instrumented.graph.outputs.extend([value for value in observed if not value.is_graph_output()])
    for node in model.graph:
        if layers.is_conv_or_gemm(node) or layers.is_dense(node):
            axis = layers.get_activation_channel_axis(node)
            for name in histograms.keys() & map(get_name, layers.get_activations([node])):
                histograms[name].channels[axis] = ChannelStatistics(axis)
    runs: list[ReferenceRun] = []
    rng = random.Random(0)
    with compile_for_cpu(instrumented) as compiled:
        for index, feed in enumerate(feeds):
            arrays = feed | compiled.run(feed)
            for name in histograms.keys() & arrays.keys():
                histograms[name].update(arrays[name])
            # Reservoir sampling in random order, so that every prefix is a uniform sample too.
            run = feed, {name: arrays[name] for name in output_names}
            runs.insert(rng.randrange(index + 1), run)
            run_bytes = sum(getattr(array, "nbytes", 0) for part in run for array in part.values())
            capacity = _MAX_REFERENCE_BYTES // (run_bytes + 1)
            del runs[np.clip(capacity, _MIN_REFERENCE_RUNS, _MAX_REFERENCE_RUNS) :]
    return histograms, runs


def measure_errors(
    compiled: CompiledModel, runs: Sequence[ReferenceRun], extra_inputs: Feed | None = None
) -> tuple[OutputError, ...]:
    """Return the error of each output against `runs`. `extra_inputs` are fed to every run."""
    accumulators: dict[str, _ErrorAccumulator] = defaultdict(_ErrorAccumulator)
    for feed, expected_outputs in runs:
        actual_outputs = compiled.run(feed | (extra_inputs or {}))
        for name, expected in expected_outputs.items():
            accumulators[name].update(actual_outputs[name], expected)
    return tuple(accumulator.to_output_error(name) for name, accumulator in accumulators.items())


class _ErrorAccumulator:
    """Accumulates the difference between actual and expected values of one output."""

    def __init__(self) -> None:
        self._noise_energy = self._signal_energy = self._max_difference = 0.0
        self._top1_matches: list[bool] = []

    def update(self, actual: Any, expected: Any) -> None:
        if isinstance(expected, list | dict):  # a sequence or a map
            elements = (v.values() if isinstance(v, dict) else v for v in (actual, expected))
            for pair in zip(*elements, strict=False):
                self.update(*pair)
            return
        actual, expected = np.asarray(actual), np.asarray(expected)
        if not is_float(expected.dtype):  # every wrong label or index has the same weight
            actual = actual == expected if actual.shape == expected.shape else np.zeros(())
            expected = np.ones(expected.shape)
        elif actual.shape != expected.shape:  # a data-dependent shape changed: count 100% error
            actual = np.zeros(expected.shape)
        elif expected.ndim == 2 and expected.shape[1] > 1:
            self._top1_matches += (actual.argmax(1) == expected.argmax(1)).tolist()
        is_finite = np.isfinite(expected)
        signal = expected[is_finite].astype(np.float64)
        noise = np.broadcast_to(actual, expected.shape)[is_finite] - signal
        noise = np.nan_to_num(noise, nan=np.inf)
        self._signal_energy += float(signal @ signal)
        self._noise_energy += float(noise @ noise)
        self._max_difference = max(self._max_difference, float(np.abs(noise).max(initial=0)))

    def to_output_error(self, name: str) -> OutputError:
        noise, signal = self._noise_energy, self._signal_energy
        return OutputError(
            name=name,
            error=math.sqrt(noise / signal) if signal else float(noise > 0),
            largest_difference=self._max_difference,
            same_top=float(np.mean(self._top1_matches)) if self._top1_matches else None,
        )
