"""The kit as pytest tests: `pytest --pyargs hal.conformance --hal-backend NAME`."""

import pytest

from hal.conformance.report import Result
from hal.conformance.runner import Runner
from hal.conformance.settings import Settings
from hal.errors import HalError
from hal.options import validate_settings

_RUNNER = pytest.StashKey[Runner]()
_RESULTS: list[Result] = []


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if "case" not in metafunc.fixturenames:
        return
    config = metafunc.config
    backend = config.getoption("hal_backend", None)
    if backend is None:
        pytest.fail("name the backend to test, with --hal-backend NAME", pytrace=False)
    options = {name: config.getoption(f"hal_{name}", None) for name in Settings.model_fields}
    options = {name: value for name, value in options.items() if value is not None}
    try:
        settings = validate_settings(Settings, options, "setting")
        runner = config.stash[_RUNNER] = Runner(backend, settings)
        config.add_cleanup(runner.close)
        metafunc.parametrize("case", list(runner.cases))
        return
    except HalError as error:
        message = str(error)
    pytest.fail(message, pytrace=False)


def test_case(case: str, pytestconfig: pytest.Config) -> None:
    """A declined case is skipped, and a known failure is an xfail."""
    result = pytestconfig.stash[_RUNNER].run_case(case)
    if result is None:
        pytest.skip("not in the sample")
    _RESULTS.append(result)
    if result.outcome == "declined":
        pytest.skip(f"declined: {result.detail}")
    if result.outcome == "known":
        pytest.xfail(result.detail)
    if result.outcome == "failed":
        pytest.fail(f"{result.detail}\n{result.model}\nreplay: {result.replay}", pytrace=False)


def test_whole_run(pytestconfig: pytest.Config) -> None:
    """At least one case ran, and no known failure is stale."""
    runner = pytestconfig.stash[_RUNNER]
    if len(_RESULTS) < len(runner.cases) and not runner.settings.sample:
        pytest.skip("this process ran only some of the cases")
    if problems := runner.find_run_problems(_RESULTS):
        pytest.fail("; ".join(problems), pytrace=False)
