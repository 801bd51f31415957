"""The kit reports each injected bug with the expected message, and passes the correct plugin."""

import pytest

import hal
from hal import conformance
from hal.conformance.cases import iter_cases
from hal.conformance.contract import ContractChecker
from tests.conformance import buggy_plugins

PLUGINS_NEEDING_A_WORKER = [
    buggy_plugins.Crashes,
    buggy_plugins.Hangs,
    buggy_plugins.KeepsProgramsInMemory,
    buggy_plugins.LeaksFiles,
    buggy_plugins.LeaksInEachRun,
    buggy_plugins.LeaksItsWeights,
]


def assert_bug_detected(plugin_class, **settings):
    report = conformance.run("under_test", cases=plugin_class.cases, **settings)
    assert not report.ok
    assert any(plugin_class.expected_message in failure.detail for failure in report.failures), (
        report.format_summary()
    )
    return report


@pytest.mark.slow
@pytest.mark.parametrize(
    "plugin_class", PLUGINS_NEEDING_A_WORKER, ids=lambda plugin_class: plugin_class.__name__
)
def test_process_level_bug_is_detected(plugin_class, register):
    register(plugin_class())
    report = assert_bug_detected(
        plugin_class, timeout=8 if plugin_class is buggy_plugins.Hangs else 60
    )
    if plugin_class in (buggy_plugins.Crashes, buggy_plugins.Hangs):  # The run continues.
        assert [result.outcome for result in report.results] == ["failed", "passed"]


def test_timeout_is_reduced_after_the_first_hang(register, in_process, monkeypatch):
    timeouts = []

    def call(self, method, *arguments, timeout):
        if method != "run":
            return getattr(self.harness, method)(*arguments)
        timeouts.append(timeout)
        raise hal.DeadlineError("no answer")

    monkeypatch.setattr("hal.conformance.harness_client.Worker.call", call)
    register(buggy_plugins.CorrectPlugin())
    conformance.run("under_test", cases=buggy_plugins.Hangs.cases)
    assert timeouts == [60, 10]


@pytest.mark.slow
def test_correct_plugin_passes_the_same_cases(register):
    register(buggy_plugins.CorrectPlugin())
    cases = {
        pattern for plugin_class in buggy_plugins.BUGGY_PLUGINS for pattern in plugin_class.cases
    }
    assert conformance.check("under_test", cases=sorted(cases)).counts["passed"] > 250


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    "plugin_class",
    [k for k in buggy_plugins.BUGGY_PLUGINS if k not in PLUGINS_NEEDING_A_WORKER],
    ids=lambda plugin_class: plugin_class.__name__,
)
def test_bug_is_detected(plugin_class, register, in_process, monkeypatch):
    # Limit the search for a supported dtype or case, which would build thousands of cases.
    neg_cases = [case.build() for case in iter_cases("op", 0) if case.operator == "Neg"]
    monkeypatch.setattr(ContractChecker, "_iter_all_cases", lambda self: iter(neg_cases))
    register(plugin_class())
    assert_bug_detected(plugin_class)


def test_executor_may_decline_a_call_with_an_empty_input(in_process):
    with hal.register(buggy_plugins.DeclinesAtRunTime()):
        report = conformance.run("under_test", cases=["edge/Flatten/float32/empty-batch/1"])
    ((reason, _),) = report.group_declines()
    assert "declined the inputs of a run" in reason
    assert not report.failures
