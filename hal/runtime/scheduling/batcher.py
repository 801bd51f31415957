"""`max_batch`: concatenates requests along the first axis, for models with independent rows."""

from __future__ import annotations

import warnings
from collections.abc import Hashable, Sequence
from contextlib import suppress
from itertools import cycle, islice
from typing import Any

import numpy as np

from hal.compare import Tolerance, compare_values, get_tolerance
from hal.descriptors import Array, TensorDesc
from hal.errors import DeviceLostError, HalError, HalWarning, OptionError
from hal.formats.loading import compute_core_fingerprint
from hal.graph.model import Model
from hal.plugin.executor import RunContext
from hal.runtime.random_inputs import generate_random_inputs
from hal.runtime.recovery.supervisor import Supervisor
from hal.storage.record_store import RecordStore

Feed = Sequence[Any]
"""The inputs or the outputs of one request."""

_TRIAL_TRANSFORMS = ((1, 0), (8, -4), (3, 1), (0.5, -0.5))
"""The scale and offset of each trial row. They differ, so that any batch statistic changes."""
_SAME_BATCH_SIZE_TOLERANCE = Tolerance(of_largest=1e-6)


class _RowDependenceError(HalError):
    """A run showed that the rows of a batch are not independent."""


class Batcher:
    """Runs one model's batches. Construction raises `OptionError` if it cannot be batched."""

    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor = supervisor
        inputs, request = supervisor.engine.inputs, supervisor.engine.request
        model, options = request.model, request.options
        self._model_name = model.name
        self._outputs = model.interface.outputs
        self._allow_fp16 = options.allow_fp16
        self._has_passed_trial = False
        reason = _check_interface(inputs, self._outputs, has_state=bool(model.interface.state))
        if reason is None:
            ranges = (desc.ranges.get(str(desc.shape[0])) for desc in inputs if desc.shape)
            self._max_row_count = min([options.max_batch or 1, *(r[1] for r in ranges if r)])
            reason = _analyze_rows(model, inputs, request.store) or self._run_random_trial(inputs)
        if reason:
            raise OptionError(f"max_batch cannot be used with {model.name}: {reason}")

    def classify_feed(self, feed: Feed) -> tuple[Hashable, int]:
        """Return the batch key of `feed`, or None if it must run alone, and its row count."""
        shapes = [value.shape for value in feed]
        row_count = shapes[0][0]
        if not 0 < 2 * row_count <= self._max_row_count or any(s[0] != row_count for s in shapes):
            return None, row_count
        return (self, *shapes), row_count

    def get_max_request_count(self, row_count: int) -> int:
        """Return how many requests of `row_count` rows fit in a batch."""
        return max(1, self._max_row_count // row_count)

    def round_request_count(self, count: int) -> int:
        """Round `count` down to a power of two if each batch size needs its own compilation."""
        return 1 << count.bit_length() - 1 if self._supervisor.engine.compiles_per_shape else count

    def run(self, feeds: Sequence[Feed], context: RunContext) -> list[Feed]:
        """Return the outputs for each feed. If this raises, the caller runs the feeds singly."""
        if self._has_passed_trial:
            return self._run_concatenated(feeds, context)
        expected_outputs = [self._supervisor.run(feed, context) for feed in feeds]
        try:
            self._run_trial(feeds, expected_outputs, context)
        except _RowDependenceError as error:
            self._max_row_count = 1
            message = f"{self._model_name}: max_batch is turned off, since {error}"
            warnings.warn(message, HalWarning, stacklevel=1)
        return expected_outputs

    def _run_concatenated(self, feeds: Sequence[Feed], context: RunContext | None) -> list[Feed]:
        row_count = len(feeds[0][0])
        batch_size = row_count * len(feeds)
        inputs = [np.concatenate(values) for values in zip(*feeds, strict=True)]
        outputs = self._supervisor.run(inputs, context)
        for desc, output in zip(self._outputs, outputs, strict=True):
            if np.shape(output)[:1] != (batch_size,):
                raise _RowDependenceError(
                    f"output {desc.name!r} has the shape {np.shape(output)} for {batch_size} rows, "
                    "so its first axis is not the batch"
                )
        # A view would expose the other callers' rows, and keep them alive.
        return [
            [output[start : start + row_count].copy() for output in outputs]
            for start in range(0, batch_size, row_count)
        ]

    def _run_random_trial(self, inputs: Sequence[TensorDesc]) -> str | None:
        """Return why a trial on random rows failed. If none can run, `run` does the trial."""
        samples = []
        for seed, transform in enumerate(_TRIAL_TRANSFORMS):
            values = generate_random_inputs(inputs, seed).values()
            feed = [_transform_value(value, seed, *transform) for value in values]
            with suppress(HalError):
                samples.append((feed, self._supervisor.run(feed)))
        if len(samples) < 2:
            return None
        batch_key, row_count = self.classify_feed(samples[0][0])
        if batch_key is None:
            return None
        count = min(len(_TRIAL_TRANSFORMS), self.get_max_request_count(row_count))
        selected_samples = islice(cycle(samples), self.round_request_count(count))
        feeds, expected_outputs = zip(*selected_samples, strict=True)
        try:
            self._run_trial(feeds, expected_outputs, None)
        except _RowDependenceError as error:
            return str(error)
        return None

    def _run_trial(
        self, feeds: Sequence[Feed], expected_outputs: Sequence[Feed], context: RunContext | None
    ) -> None:
        """Check that batched rows match `expected_outputs`, and do not depend on the other rows.

        The second check is stricter, because at one batch size even the rounding is the same.
        """
        try:
            batched_outputs = self._run_concatenated(feeds, context)
            repeated_output = self._run_concatenated([feeds[0]] * len(feeds), context)[0]
        except (_RowDependenceError, DeviceLostError):
            raise
        except HalError as error:
            if context and context.cancelled:
                raise
            raise _RowDependenceError(f"rows that run alone fail in a batch: {error}") from error
        for index, desc in enumerate(self._outputs):
            dtype_tolerance = get_tolerance(
                expected_outputs[0][index], allow_fp16=self._allow_fp16, quantized=bool(desc.quant)
            )
            pairs = zip(batched_outputs, expected_outputs, strict=True)
            checks = [(actual, expected, dtype_tolerance) for actual, expected in pairs]
            checks.append((batched_outputs[0], repeated_output, _SAME_BATCH_SIZE_TOLERANCE))
            for actual, expected, tolerance in checks:
                if not (difference := compare_values(actual[index], expected[index], tolerance)).ok:
                    raise _RowDependenceError(
                        f"its rows are not independent: in a trial, output {desc.name!r} changed "
                        f"with the other rows of the batch ({difference})"
                    )
        # A trial on identical feeds proves nothing.
        self._has_passed_trial = not all(all(map(np.array_equal, f, feeds[0])) for f in feeds)


def _check_interface(
    inputs: Sequence[TensorDesc], outputs: Sequence[TensorDesc], *, has_state: bool
) -> str | None:
    """Return why a model with this interface cannot be batched, or None."""
    if has_state:
        return "it has variables, which all rows would share"
    if not inputs:
        return "it has no inputs"
    for kind, descs in (("input", inputs), ("output", outputs)):
        for desc in descs:
            if desc.sequence or desc.optional or desc.shape == ():
                return f"{kind} {desc.name!r} is {desc}, which has no batch axis"
    for desc in inputs:
        if desc.shape is None:
            return f"the rank of input {desc.name!r} is unknown. Set it with the shapes option"
        if isinstance(desc.shape[0], int):
            return f"input {desc.name!r} is {desc}, so its batch size is fixed at {desc.shape[0]}"
    return None


def _analyze_rows(model: Model, inputs: Sequence[TensorDesc], store: RecordStore) -> str | None:
    """Return why rows are not proven independent. It is cached, as a warm start reads no graph."""
    shapes = {desc.name: desc.shape or () for desc in inputs}
    key = model.source and f"row dependence {model.digest} {shapes} {compute_core_fingerprint()}"
    if key and (cached_reason := store.read(key)) is not None:
        return cached_reason.decode() or None
    from hal.runtime.scheduling.rows.analysis import find_row_dependence

    cause = find_row_dependence(model.read_graph(), shapes)
    reason = f"its rows are not independent, or cannot be proven to be: {cause}" if cause else ""
    if key:
        store.write(key, reason.encode())
    return reason or None


def _transform_value(value: Array, seed: int, scale: float, offset: float) -> Array:
    if value.dtype.kind == "f":
        return np.asarray(value * scale + offset, value.dtype)
    if value.dtype.kind in "iub" and value.size == 1:  # the generator sets these to 1 for any seed
        return np.full_like(value, (1, 0, 2, 3)[seed])
    return value
