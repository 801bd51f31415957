"""The rules of the kit, its reports and its command."""

import json
import shlex
import subprocess
import sys

import pytest
from click.testing import CliRunner

import hal
from hal import conformance
from hal.cli import main
from hal.conformance.case import matches_pattern
from hal.conformance.runner import Runner
from hal.conformance.settings import Settings
from tests.conformance import buggy_plugins

pytestmark = pytest.mark.usefixtures("in_process")
MARKUP = "<script>alert(1)</script>\x1b[2J"


class PartialPlugin(buggy_plugins.IgnoresAlpha):
    """Correct for Relu and incorrect for some LeakyRelu. It declines everything else."""

    __version__ = "4.5"

    def check(self, op):
        is_supported = op.type in ("Relu", "LeakyRelu") and op.inputs[0].dtype == "float32"
        return None if is_supported else MARKUP


@pytest.fixture(scope="module")
def partial_plugin():
    with hal.register(PartialPlugin()):
        yield


@pytest.fixture(scope="module")
def report(partial_plugin):
    return conformance.run(
        "under_test", cases=["op/Relu/float32/0", "op/Relu/int8", "op/LeakyRelu", "op/Neg"], seed=3
    )


def run_cli(*arguments):
    return CliRunner().invoke(main, ["conformance", *map(str, arguments)])


def test_declines_are_counted_separately_and_shown_by_dtype(report):
    assert report.counts == {"passed": 3, "declined": 14, "failed": 3, "known": 0}
    assert report.build_support_table() == (
        ["operator", "float32"],
        [["LeakyRelu", "FAILS"], ["Relu", "yes"]],
    )
    assert report.support["Relu"] == {"float32": {"passed": 1}, "int8": {"declined": 1}}
    assert report.group_declines()[0][0] == MARKUP
    assert "plugin PartialPlugin 4.5" in str(report)


def test_replay_command_reproduces_the_failure(report, tmp_path):
    failure = report.failures[0]
    assert f"replay: {failure.replay}" in str(report)
    assert "LeakyRelu <alpha: float = " in failure.model
    result = run_cli(*shlex.split(failure.replay)[2:], "--json", "--html", tmp_path / "report.html")
    replayed = json.loads(result.stdout)
    assert (result.exit_code, replayed["ok"]) == (1, False)
    assert [(r["id"], r["detail"]) for r in replayed["results"]] == [(failure.id, failure.detail)]
    assert failure.replay in (tmp_path / "report.html").read_text()


def test_backend_messages_are_escaped(report, tmp_path):
    report.write_html(tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert ("<script>" in page, "&lt;script&gt;" in page) == (False, True)
    assert "\x1b" not in str(report.model_copy(update={"problems": [MARKUP]}))


def test_known_failures_are_strict(report, tmp_path):
    passing_id = next(r.id for r in report.filter_results("passed") if "Leaky" in r.id)
    failing_id = report.failures[0].id
    file = tmp_path / "known.toml"  # With a BOM and CRLF, as Notepad saves it.
    file.write_bytes(
        f'\ufeff"{failing_id}" = "bug 12"\r\n"{passing_id}" = "bug 13"\r\n"Neg" = "old"'.encode()
    )
    with Runner("under_test", Settings(known_failures=file, seed=3, cases=["op"])) as runner:
        results = [
            runner.run_case(case_id) for case_id in (failing_id, passing_id, "op/Neg/float32/0")
        ]
        assert [result.outcome for result in results] == ["known", "failed", "declined"]
        assert results[1].detail == "it passes, but is listed as a known failure: bug 13"
        runner.settings = runner.settings.model_copy(update={"cases": ()})
        assert runner.find_run_problems(results) == [
            "the known failure 'Neg' matches no case that ran: remove it"
        ]
        assert runner.find_run_problems(results[2:])[0].startswith("the backend ran nothing")


def test_a_sample_counts_only_cases_that_run(partial_plugin):
    report = conformance.check("under_test", cases=["op/Relu"], sample=2)
    assert (report.counts["passed"], "partial run" in report.status_line) == (2, True)


def test_generated_cases_are_skipped_on_the_reference_backend():
    result = run_cli("reference", "--case", "op/Relu")
    assert result.exit_code == 1
    assert "this backend's kernels compute their expected values" in result.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["cpuu"], "did you mean 'cpu'"),
        (["cpu", "--case", "op/Nothing"], "no case matches 'op/Nothing'"),
        (["cpu", "--sample", "0"], "bad setting 'sample'"),
        (["cpu", "--hint", "x"], "--hint takes KEY=VALUE"),
        (
            ["cpu", "--known-failures", "missing.toml"],
            "cannot read the known failures in missing.toml",
        ),
        (["cpu", "--html", "no/such/report.html"], "its directory does not exist"),
    ],
)
def test_invalid_arguments_are_rejected(arguments, message):
    result = run_cli(*arguments)
    assert (result.exit_code, result.stdout) == (1, "")
    assert message in result.stderr


def test_a_known_failure_needs_a_reason():
    with pytest.raises(hal.OptionError, match="known_failures"):
        conformance.run("cpu", known_failures={"op/Conv": " "})


def test_patterns_match_whole_id_parts():
    case_id = "op/Conv/float32/12"
    assert all(
        matches_pattern(case_id, [p])
        for p in (case_id, "op", "Conv", "Conv/float32/", "op/*/float*")
    )
    assert not any(
        matches_pattern(case_id, [p]) for p in ("op/Conv/float32/1", "Con", "op/float32")
    )


def test_the_pytest_plugin_imports_nothing():
    code = "import sys; old = set(sys.modules); import hal_pytest; print(*set(sys.modules) - old)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout
    assert set(loaded.split()) - {"__future__"} == {"hal_pytest"}
