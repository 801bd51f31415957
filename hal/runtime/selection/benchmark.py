"""Compiles and times a plan for each real device, and selects the fastest accurate one."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from statistics import median
from typing import Any, Generic

import numpy as np

from hal.artifacts.device_snapshot import DeviceSnapshot
from hal.artifacts.manifest import compute_device_digest
from hal.artifacts.selection_result import SelectionResult, ShapeKey, TrialRecord
from hal.compilation.planning import plan_request, resolve_candidates
from hal.compilation.request import BenchmarkRequired, CompileRequest
from hal.errors import HalError, UnsupportedError
from hal.planning.candidates import BackendOrder, is_low_power_device
from hal.planning.plan import Measurement, Plan, StaticShapesRequired
from hal.planning.symbol_table import GuardViolationError
from hal.plugin.tensor import Tensor
from hal.registry.discovery import get_backend
from hal.runtime.selection.accuracy_check import AccuracyChecker
from hal.runtime.selection.trial_program import ProgramLoader, ProgramT
from hal.storage.hashing import compute_digest

BUDGET_SECONDS = 20.0
"""No further trial starts after this time."""
_TIMING_SECONDS_PER_TRIAL = 0.3
_MIN_ROUND_COUNT, _MAX_ROUND_COUNT = 3, 200
_MAX_SLOWDOWN = 2.0
"""A trial that takes this multiple of the fastest trial's time is not timed further."""
_BASELINE_TIME_FACTOR = 0.97
"""An accelerator must be faster than the CPU by more than the measurement noise."""


@dataclass(eq=False)
class _Trial(Generic[ProgramT]):
    order: BackendOrder
    backends: list[str]
    program: ProgramT | None = None
    needs_static_shapes: bool = False
    rejection_reason: str | None = None
    plan_digest: str = ""
    is_skipped: bool = False
    failed_backends: list[str] = field(default_factory=list)
    """The backends that raised an exception during this trial. It may not recur."""
    run_seconds: list[float] = field(default_factory=list)

    @property
    def median_seconds(self) -> float:
        return median(self.run_seconds)

    def reject_for_failure(self, cause: object, backends: Sequence[str] = ()) -> None:
        """Record a failure of `backends`, or by default of the backend under trial."""
        self.rejection_reason = f"discarded: {cause}"
        self.failed_backends = list(backends or self.order.names[:1])


class BackendBenchmark(Generic[ProgramT]):
    """Measures candidate plans on a model's first inputs, against the CPU's `baseline` program.

    `static_request` has the shapes of those inputs. `partial_result` is an unfinished selection to
    resume, whose rejected trials are not repeated.
    """

    def __init__(
        self,
        request: CompileRequest,
        static_request: CompileRequest,
        load_program: ProgramLoader[ProgramT],
        baseline: ProgramT,
        partial_result: SelectionResult | None = None,
    ) -> None:
        self._request, self._static_request = request, static_request
        self._load_program = load_program
        self._candidates = resolve_candidates(request)
        self._baseline_program = baseline
        baseline_order = self._candidates.get_baseline_order()
        self._baseline = _Trial(baseline_order, baseline.plan.backends, baseline)
        self._baseline.failed_backends = [name for _, name in baseline.build.manifest.failed]
        self._trials = [self._baseline]
        previous = partial_result
        self._previous_rejections = previous.rejected_trials if previous else []
        self._previous_winners = [previous.general_order, previous.static_order] if previous else []
        self._previous_failures = previous.failed_orders if previous else []
        self._plan_digests = {_compute_plan_digest(baseline.plan)}
        self._plan_digests.update(record.plan_digest for record in self._previous_rejections)

    def run(
        self, inputs: Sequence[Any], shapes: ShapeKey
    ) -> tuple[SelectionResult, ProgramT, ProgramT | None]:
        """Run the trials on `inputs`, which have these `shapes`.

        Returns the selection, and the programs of its `general_order` and `static_order`. All other
        programs are closed.
        """
        inputs = [np.asarray(value) if isinstance(value, Tensor) else value for value in inputs]
        winners = [self._baseline]
        try:
            self._compile_trials(inputs)
            _time_trials([trial for trial in self._trials if not trial.rejection_reason], inputs)
            accepted = [trial for trial in self._trials if not trial.rejection_reason]
            best = self._select_fastest(accepted)
            general = self._select_fastest([t for t in accepted if not t.needs_static_shapes])
            winners = [general, best]
        finally:
            for trial in self._trials:
                if trial.program and trial not in winners:
                    trial.program.close()
        assert general.program is not None
        static_program = best.program if best.needs_static_shapes else None
        return self._create_selection(best, general, shapes), general.program, static_program

    def _compile_trials(self, inputs: Sequence[Any]) -> None:
        """Compile each candidate, and reject those that fail or are inaccurate."""
        deadline = time.perf_counter() + BUDGET_SECONDS
        baseline_request = replace(self._request, backend_order=self._baseline.order)
        checker = AccuracyChecker(
            baseline_request, self._load_program, self._baseline_program, inputs
        )
        finished_backends: set[str] = set()
        has_started = False
        for order in self._get_pending_orders():
            name = order.names[0]
            trial, is_new = _Trial[ProgramT](order, [name]), order not in self._previous_winners
            if name in finished_backends and is_new:
                continue
            # At least one new candidate is tried each time, so resumed selections terminate.
            if has_started and time.perf_counter() > deadline:
                trial.is_skipped = True
                trial.rejection_reason = (
                    f"not tried yet: the budget of {BUDGET_SECONDS:g} s was spent"
                )
                self._trials.append(trial)
                finished_backends.add(name)
                continue
            try:
                if self._plan_trial(trial):
                    self._trials.append(trial)
                    has_started |= is_new
                    if not trial.rejection_reason:
                        self._check_trial(trial, checker)
            except (HalError, MemoryError) as error:
                if trial not in self._trials:
                    self._trials.append(trial)
                trial.reject_for_failure(error)
            if trial.backends == [name]:  # its other orders give the same plan
                finished_backends.add(name)

    def _get_pending_orders(self) -> list[BackendOrder]:
        """Return earlier winners, then untried orders, then those that failed before."""
        rejected_orders = {record.order for record in self._previous_rejections}
        orders = self._candidates.get_alternative_orders()
        return sorted(
            (order for order in orders if order not in rejected_orders),
            key=lambda order: (
                order not in self._previous_winners,
                order in self._previous_failures,
            ),
        )

    def _plan_trial(self, trial: _Trial[ProgramT]) -> bool:
        """Plan the trial's order. Return False if that gives a plan that was already tried."""
        candidates = self._candidates.apply_order(trial.order)
        request = self._static_request if trial.needs_static_shapes else self._request
        placement = plan_request(request, candidates)
        if isinstance(placement, StaticShapesRequired):
            trial.needs_static_shapes = True
            placement = plan_request(self._static_request, candidates)
        if isinstance(placement, StaticShapesRequired):
            raise UnsupportedError("it needs static shapes, and an input has none")
        plan, failures = placement.plan, candidates.failures
        is_baseline = set(plan.backends) == set(self._baseline.backends)
        if failures and is_baseline:
            trial.reject_for_failure("; ".join(failures.values()), list(failures))
            return True
        trial.failed_backends = list(failures)
        trial.backends, trial.plan_digest = plan.backends, _compute_plan_digest(plan)
        is_duplicate = trial.plan_digest in self._plan_digests
        self._plan_digests.add(trial.plan_digest)
        if is_duplicate:
            self._baseline.failed_backends += failures
        return not (is_baseline or is_duplicate)

    def _check_trial(self, trial: _Trial[ProgramT], checker: AccuracyChecker) -> None:
        """Compile the trial's plan, and reject it unless its outputs are accurate."""
        request = self._static_request if trial.needs_static_shapes else self._request
        program = self._load_program(replace(request, backend_order=trial.order))
        if isinstance(program, StaticShapesRequired | BenchmarkRequired):
            trial.reject_for_failure("it failed to compile")
            return
        trial.program = program
        failed_backends = [name for _, name in program.build.manifest.failed]
        if program.plan.backends != trial.backends:
            trial.reject_for_failure("it failed to compile", failed_backends)
            return
        trial.failed_backends += failed_backends
        try:
            if mismatch := checker.find_mismatch(program):
                trial.rejection_reason = f"discarded: {mismatch}"
        except GuardViolationError:  # Its plan for all shapes cannot be checked on these inputs.
            program.close()
            trial.program, trial.needs_static_shapes = None, True
            self._plan_trial(trial)
            if not trial.rejection_reason:
                self._check_trial(trial, checker)

    def _select_fastest(self, trials: list[_Trial[ProgramT]]) -> _Trial[ProgramT]:
        if self._request.options.power == "low-power":
            low_power = [t for t in trials if is_low_power_device(get_backend(t.order.names[0]))]
            trials = low_power or trials
        factors = {self._baseline: _BASELINE_TIME_FACTOR}
        return min(trials, key=lambda trial: trial.median_seconds * factors.get(trial, 1))

    def _create_selection(
        self, best: _Trial[ProgramT], general: _Trial[ProgramT], shapes: ShapeKey
    ) -> SelectionResult:
        measurements = {t: self._create_measurement(t, best, general) for t in self._trials}
        rejections = [
            TrialRecord(order=t.order, plan_digest=t.plan_digest, measurement=measurements[t])
            for t in self._trials[1:]
            if not (t.is_skipped or t.failed_backends or t in (best, general))
        ]
        backends = {get_backend(name) for name in (*best.backends, *general.backends)}
        failed_backends = {name for trial in self._trials for name in trial.failed_backends}
        return SelectionResult(
            general_order=general.order,
            static_order=best.order if best.needs_static_shapes else None,
            static_shapes=shapes if best.needs_static_shapes else None,
            measurements=[
                *measurements.values(),
                *(record.measurement for record in self._previous_rejections),
            ],
            devices=[(b.plugin.name, b.name, compute_device_digest(b)) for b in backends],
            snapshot=DeviceSnapshot.capture(self._candidates),
            rejected_trials=[*self._previous_rejections, *rejections],
            failed_orders=[trial.order for trial in self._trials if trial.failed_backends],
            failed_backends=self._candidates.get_ids(failed_backends),
            is_final=not (failed_backends or any(trial.is_skipped for trial in self._trials)),
        )

    def _create_measurement(
        self, trial: _Trial[ProgramT], best: _Trial[ProgramT], general: _Trial[ProgramT]
    ) -> Measurement:
        is_low_power = self._request.options.power == "low-power"
        if trial.rejection_reason:
            verdict = trial.rejection_reason
        elif trial is best:
            verdict = "chosen for these input shapes" if best.needs_static_shapes else "chosen"
        elif trial is general:
            verdict = "chosen for other input shapes"
        elif is_low_power and trial.median_seconds < best.median_seconds:
            verdict = "faster, but low-power prefers an NPU or an integrated GPU"
        else:
            verdict = "not faster"
        seconds = trial.median_seconds if trial.run_seconds else None
        return Measurement(backends=trial.backends, seconds=seconds, verdict=verdict)


def _compute_plan_digest(plan: Plan) -> str:
    return compute_digest(*(partition.model_dump_json() for partition in plan.partitions))


def _time_trials(trials: list[_Trial[ProgramT]], inputs: Sequence[Any]) -> None:
    """Run the trials round-robin, and drop each one that is far slower than the fastest."""
    baseline, deadline = trials[0], time.perf_counter() + _TIMING_SECONDS_PER_TRIAL * len(trials)
    for round_count in range(1, _MAX_ROUND_COUNT + 1):
        for trial in trials:
            assert trial.program is not None
            start_time = time.perf_counter()
            try:
                trial.program.run(inputs)
            except HalError as error:
                if trial is baseline:
                    raise
                trial.reject_for_failure(error)
            trial.run_seconds.append(time.perf_counter() - start_time)
        trials = [trial for trial in trials if not trial.rejection_reason]
        if round_count > 1 and trials:
            max_seconds = _MAX_SLOWDOWN * min(trial.median_seconds for trial in trials)
            trials = [trial for trial in trials if min(trial.run_seconds) < max_seconds]
        if len(trials) < 2 or (round_count >= _MIN_ROUND_COUNT and time.perf_counter() > deadline):
            return
