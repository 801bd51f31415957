"""The conformance kit: a backend must decline or pass each case. See docs/conformance.md."""

from typing import Any

from hal.conformance.report import Report, Result
from hal.conformance.runner import Runner
from hal.conformance.settings import Settings
from hal.options import validate_settings

__all__ = ["Report", "Result", "Settings", "check", "run"]


def run(backend: str, **settings: Any) -> Report:
    """Run the kit on `backend` in a worker process. `settings` are the fields of `Settings`."""
    with Runner(backend, validate_settings(Settings, settings, "setting")) as runner:
        return runner.run()


def check(backend: str, **settings: Any) -> Report:
    """Call `run`, and raise `AssertionError` with the failures unless the backend passes."""
    __tracebackhide__ = True
    report = run(backend, **settings)
    if not report.ok:
        raise AssertionError(f"{backend} does not conform\n{report.format_summary()}")
    return report
