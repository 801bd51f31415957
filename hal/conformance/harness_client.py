"""Calls a `BackendHarness` in a worker process."""

from __future__ import annotations

import time
from collections.abc import Mapping
from typing import Any

from hal.conformance.case import CaseData
from hal.conformance.harness import BackendHarness
from hal.conformance.tolerances import check_outputs
from hal.errors import DeadlineError, DeviceLostError, UnsupportedError
from hal.ipc.worker import Worker

_STARTUP_TIMEOUT_SECONDS = 120
_MIN_REDUCED_TIMEOUT_SECONDS = 10.0
_REDUCED_TIMEOUT_FACTOR = 5


class HarnessClient:
    """Starts a worker on first use, and again after a crash, a timeout or a lost device.

    A driver that hangs on one case tends to hang on many. So after the first timeout, `run` gets a
    reduced timeout: a multiple of the slowest call so far.
    """

    def __init__(self, backend_name: str, hints: Mapping[str, Any], timeout: float) -> None:
        self._harness_arguments = backend_name, hints
        self._timeout = timeout
        self._has_timed_out = False
        self._reduced_timeout = _MIN_REDUCED_TIMEOUT_SECONDS
        self._worker: Worker | None = None

    def call(self, method: str, *arguments: Any) -> Any:
        """Call `method` of the harness, and return its result."""
        if self._worker is None or not self._worker.alive:
            self.close()
            self._worker = Worker(
                BackendHarness,
                *self._harness_arguments,
                timeout=_STARTUP_TIMEOUT_SECONDS,
                quiet=True,
            )
        is_reduced = self._has_timed_out and method == "run"
        timeout = min(self._timeout, self._reduced_timeout) if is_reduced else self._timeout
        start_time = time.monotonic()
        try:
            result = self._worker.call(method, *arguments, timeout=timeout)
        except (DeviceLostError, DeadlineError) as error:
            self._has_timed_out |= isinstance(error, DeadlineError)
            self.close()
            raise
        duration = time.monotonic() - start_time
        self._reduced_timeout = max(self._reduced_timeout, _REDUCED_TIMEOUT_FACTOR * duration)
        return result

    def call_with_case(self, method: str, case: CaseData, *arguments: Any) -> Any:
        """Call a `method` whose first arguments are a model and its feeds."""
        return self.call(method, case.model, case.feeds, *arguments)

    def check_case(self, case: CaseData, **options: Any) -> None:
        """Run `case`. Raises `UnsupportedError` for a decline, and another error for a failure."""
        check_outputs(case, self.call_with_case("run", case, options))

    def is_supported(self, case: CaseData) -> bool:
        """Return whether the backend accepts the model, without compiling it."""
        try:
            self.call_with_case("check_supported", case)
        except UnsupportedError:
            return False
        return True

    def close(self) -> None:
        """Stop the worker process. A later call starts a new one."""
        if self._worker:
            self._worker.close()
        self._worker = None
