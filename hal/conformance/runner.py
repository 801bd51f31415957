"""Selects the cases, runs each on the backend, and collects the results."""

from __future__ import annotations

import shlex
import time
import zlib
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import Self

import pydantic_core

from hal.conformance import cases
from hal.conformance.case import Case, matches_pattern
from hal.conformance.cases.dynamic import create_dynamic_case
from hal.conformance.contract import CONTRACT_CHECKS, ContractChecker
from hal.conformance.harness_client import HarnessClient
from hal.conformance.report import BackendInfo, Outcome, Report, Result
from hal.conformance.settings import Settings
from hal.errors import HalError, OptionError, UnsupportedError, format_names
from hal.options import count_available_cpus
from hal.tools.progress import track_progress

_GROUPS = (*cases.GROUPS, "contract")
_MAX_WORKERS = 4
_REFERENCE_NOTE = (
    "generated cases are skipped: this backend's kernels compute their expected values"
)


class Runner:
    """One run of the kit on one backend."""

    def __init__(self, backend_name: str, settings: Settings) -> None:
        self.settings = settings
        client = HarnessClient(backend_name, settings.hints, settings.timeout)
        self._clients = [client]
        self._run_counts: Counter[tuple[str, ...]] = Counter()
        """The number of cases that were not declined, by the first two parts of their id."""
        try:
            self._backend_info: BackendInfo = client.call("get_backend_info")
        except BaseException:
            self.close()
            raise
        device = self._backend_info.device
        self._is_reference = self._backend_info.plugin == "reference"
        self._contract_checker = ContractChecker(client, device.capabilities, settings.seed)
        # A real accelerator may not support two processes, and a partial run is short.
        if (device.type == "cpu" or device.simulated) and settings.selects_all_cases:
            for _ in range(min(count_available_cpus(), _MAX_WORKERS) - 1):
                self._clients.append(HarnessClient(backend_name, settings.hints, settings.timeout))
        self._idle_clients = self._clients[::-1]

    @cached_property
    def cases(self) -> dict[str, Case | None]:
        """The selected cases by id, in execution order. A contract check has the value None."""
        patterns = self.settings.cases or ("*",)
        selected = {
            case_id: case
            for case_id, case in self._iter_candidates(patterns)
            if matches_pattern(case_id, patterns)
        }
        for pattern in patterns:
            if not any(matches_pattern(case_id, [pattern]) for case_id in selected):
                note = f". The {_REFERENCE_NOTE}" if self._is_reference else ""
                raise OptionError(
                    f"no case matches {pattern!r}. Use whole parts of an id, such as Conv or "
                    f"op/Conv/float32, or a group: {format_names(_GROUPS)}{note}"
                )
        return selected

    def run(self) -> Report:
        """Run the selected cases."""
        start_time = time.perf_counter()
        progress = track_progress(self._run_cases(), self._backend_info.backend, len(self.cases))
        results = list(filter(None, progress))
        return Report(
            subject=self._backend_info,
            settings=self.settings.model_dump(mode="json", exclude_defaults=True),
            seconds=time.perf_counter() - start_time,
            results=results,
            problems=self.find_run_problems(results),
            notes=[_REFERENCE_NOTE] if self._is_reference else [],
        )

    def run_case(self, case_id: str) -> Result | None:
        """Run one case, or return None if its operator has reached `settings.sample` runs."""
        case, sample_key = self.cases[case_id], tuple(case_id.split("/")[:2])
        if self._run_counts[sample_key] == self.settings.sample:
            return None
        outcome, detail = self._get_outcome(case_id)
        self._run_counts[sample_key] += outcome != "declined"
        known_failures = self.settings.known_failures.items()
        reasons = (text for pattern, text in known_failures if matches_pattern(case_id, [pattern]))
        if reason := next(reasons, None):
            if outcome == "failed":
                outcome, detail = "known", f"{reason} ({detail})"
            elif outcome == "passed":
                outcome, detail = "failed", f"it passes, but is listed as a known failure: {reason}"
        is_failure = outcome in ("failed", "known")
        return Result(
            id=case_id,
            outcome=outcome,
            detail=detail,
            operator=case.operator if case else "",
            dtype=case.dtype if case else "",
            model=str(case.build()) if case and is_failure else "",
            replay=self._format_replay_command(case_id) if is_failure else "",
        )

    def find_run_problems(self, results: list[Result]) -> list[str]:
        """Return the run-level failures: no case ran, or a known failure is stale."""
        problems = []
        if all(result.outcome == "declined" for result in results):
            reason_counts = Counter(result.detail for result in results)
            reasons = "; ".join(reason for reason, _ in reason_counts.most_common(3))
            problems.append(
                f"the backend ran nothing: it declined every case, mostly for: {reasons}"
            )
        run_ids = [result.id for result in results if result.outcome != "declined"]
        for pattern in self.settings.known_failures if self.settings.selects_all_cases else ():
            if not any(matches_pattern(case_id, [pattern]) for case_id in run_ids):
                problems.append(
                    f"the known failure {pattern!r} matches no case that ran: remove it"
                )
        return problems

    def close(self) -> None:
        """Stop the worker processes."""
        for client in self._clients:
            client.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _iter_candidates(self, patterns: tuple[str, ...]) -> Iterator[tuple[str, Case | None]]:
        """Yield the cases of the groups that can match. Loading onnx's tests takes seconds."""
        prefixes = {pattern.strip("/").partition("/")[0] for pattern in patterns}
        seed = self.settings.seed
        has_symbolic_shapes = self._backend_info.device.capabilities.symbolic_shapes
        for group in cases.GROUPS:
            can_match = group in prefixes or not prefixes <= set(_GROUPS)
            if can_match and not (self._is_reference and group in cases.GENERATED_GROUPS):
                group_cases = list(cases.iter_cases(group, seed))
                if has_symbolic_shapes and group in cases.GENERATED_GROUPS:
                    group_cases += list(map(create_dynamic_case, group_cases))
                if self.settings.sample:  # Shuffle, so that a sample spans dtypes and attributes.
                    group_cases.sort(key=lambda case: zlib.crc32(f"{case.id} {seed}".encode()))
                yield from ((case.id, case) for case in group_cases)
        if not self.settings.plan_only:
            yield from dict.fromkeys(CONTRACT_CHECKS).items()

    def _run_cases(self) -> Iterator[Result | None]:
        """Run the model cases on all workers, and then the contract checks on one."""
        model_case_ids = [case_id for case_id, case in self.cases.items() if case]
        with ThreadPoolExecutor(len(self._clients)) as pool:
            yield from pool.map(self.run_case, model_case_ids)
        for client in self._clients[1:]:
            client.close()
        yield from (self.run_case(case_id) for case_id, case in self.cases.items() if not case)

    def _get_outcome(self, case_id: str) -> tuple[Outcome, str]:
        """Run a case or a contract check, and convert its exception to an outcome and a detail."""
        try:
            if case := self.cases[case_id]:
                return self._run_model_case(case), ""
            CONTRACT_CHECKS[case_id](self._contract_checker)
            return "passed", ""
        except UnsupportedError as error:
            return "declined", str(error)
        except HalError as error:
            return "failed", str(error)
        except Exception as error:
            return "failed", f"{type(error).__name__}: {error}"

    def _run_model_case(self, case: Case) -> Outcome:
        client = self._idle_clients.pop()
        try:
            if self.settings.plan_only:
                client.call_with_case("check_supported", case.build())
                return "accepted"
            client.check_case(case.build())
            return "passed"
        finally:
            self._idle_clients.append(client)

    def _format_replay_command(self, case_id: str) -> str:
        arguments = ["hal", "conformance", self._backend_info.backend, "--case", case_id]
        for name in ("seed", "timeout"):
            if (value := getattr(self.settings, name)) != Settings.model_fields[name].default:
                arguments += [f"--{name}", str(value)]
        for key, value in self.settings.hints.items():
            arguments += ["--hint", f"{key}={pydantic_core.to_json(value).decode()}"]
        return shlex.join(arguments)
