"""The result of a run of the kit, as data, text, Markdown and HTML."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable
from importlib.metadata import version
from pathlib import Path
from textwrap import indent
from typing import Any, Literal, get_args

from pydantic import Field, computed_field

from hal import text
from hal.descriptors import FrozenModel
from hal.plugin.device import Device
from hal.version import __version__

Outcome = Literal["passed", "declined", "failed", "known", "accepted"]
"""A `known` case failed for a listed reason. An `accepted` one was planned and not run."""

_COLUMNS = (
    *("float32", "float16", "bfloat16", "float64", "int8", "uint8", "int32", "int64", "bool"),
    *("QDQ int8", "QDQ uint8", "other"),
)
_MAX_DETAILED_FAILURES = 50


class BackendInfo(FrozenModel):
    """The backend under test. `device.version` is the version of the driver."""

    backend: str
    plugin: str
    plugin_version: str
    device: Device


class Result(FrozenModel):
    """The result of one case."""

    id: str
    outcome: Outcome
    detail: str = ""
    """The reason for a decline, or the cause of a failure."""
    operator: str = ""
    dtype: str = ""
    model: str = ""
    """For a failure, the case's operands and nodes."""
    replay: str = ""
    """For a failure, the command that runs this case alone."""


class Report(FrozenModel):
    """A run of the kit. `str` formats the support table, the failures and the status line."""

    subject: BackendInfo
    versions: dict[str, str] = Field(
        default_factory=lambda: {"nnhal": __version__, "onnx": version("onnx")}
    )
    settings: dict[str, Any]
    """The settings that differ from their defaults."""
    seconds: float
    problems: list[str]
    """Failures of the run that belong to no single case."""
    notes: list[str]
    results: list[Result] = Field(repr=False)

    @computed_field  # type: ignore[prop-decorator]
    @property
    def ok(self) -> bool:
        """Whether the backend ran something, and nothing failed."""
        return not self.problems and not self.failures

    @computed_field  # type: ignore[prop-decorator]
    @property
    def counts(self) -> dict[str, int]:
        """The number of cases of each outcome."""
        outcome_counts: Counter[str] = Counter(result.outcome for result in self.results)
        return {
            name: outcome_counts[name]
            for name in get_args(Outcome)
            if outcome_counts[name] or name != "accepted"
        }

    @computed_field(repr=False)  # type: ignore[prop-decorator]
    @property
    def support(self) -> dict[str, dict[str, Counter[str]]]:
        """For each operator and type, the number of cases of each outcome."""
        counts: dict[str, dict[str, Counter[str]]] = defaultdict(lambda: defaultdict(Counter))
        for result in self.results:
            if result.operator:
                counts[result.operator][result.dtype][result.outcome] += 1
        return {operator: dict(counts[operator]) for operator in sorted(counts)}

    @property
    def failures(self) -> list[Result]:
        """The cases that failed, excluding known failures."""
        return self.filter_results("failed")

    def filter_results(self, outcome: Outcome) -> list[Result]:
        """Return the results that have `outcome`."""
        return [result for result in self.results if result.outcome == outcome]

    def build_support_table(self) -> tuple[list[str], list[list[str]]]:
        """Return the headers and rows. Operators that are always declined have no row."""
        rows = {}
        for operator, counts_by_dtype in self.support.items():
            counts_by_column: dict[str, Counter[str]] = defaultdict(Counter)
            for dtype, counts in counts_by_dtype.items():
                counts_by_column[dtype if dtype in _COLUMNS else "other"] += counts
            if any(set(counts) != {"declined"} for counts in counts_by_column.values()):
                rows[operator] = {
                    column: _format_cell(counts) for column, counts in counts_by_column.items()
                }
        columns = [c for c in _COLUMNS if any(row.get(c, "no") != "no" for row in rows.values())]
        cells = [[name, *(row.get(column, "") for column in columns)] for name, row in rows.items()]
        return ["operator", *columns], cells

    def group_declines(self) -> list[tuple[str, list[str]]]:
        """Return each decline reason with its case ids, most frequent first."""
        ids_by_reason = defaultdict(list)
        for result in self.filter_results("declined"):
            ids_by_reason[result.detail].append(result.id)
        return sorted(ids_by_reason.items(), key=lambda item: -len(item[1]))

    @property
    def heading(self) -> str:
        """The backend, plugin, device and versions, on one line."""
        subject, device = self.subject, self.subject.device
        versions = ", ".join(f"{name} {number}" for name, number in self.versions.items())
        return (
            f"{subject.backend}: plugin {subject.plugin} {subject.plugin_version}".rstrip()
            + f", device {device.name}{' (simulated)' * device.simulated}"
            + f", driver {device.version or 'unknown'}; {versions}"
        )

    @property
    def status_line(self) -> str:
        """PASSED or FAILED, with the counts and the duration."""
        names = {"known": "known failures"}
        counts = ", ".join(f"{n} {names.get(name, name)}" for name, n in self.counts.items())
        scope = " (partial run)" * any(map(self.settings.get, ("cases", "sample", "plan_only")))
        return f"{'PASSED' if self.ok else 'FAILED'}{scope}: {counts}, in {self.seconds:.0f} s"

    def format_summary(self) -> str:
        """Return each failure with its replay command, followed by the status line."""
        lines = []
        for result in self.failures[:_MAX_DETAILED_FAILURES]:
            details = indent(f"{result.model}\nreplay: {result.replay}".lstrip(), "    ")
            lines += [f"FAILED {result.id}: {result.detail}", details]
        lines += (f"FAILED, replay: {r.replay}" for r in self.failures[_MAX_DETAILED_FAILURES:])
        lines += (f"FAILED: {problem}" for problem in self.problems)
        lines += (f"Note: {note}" for note in self.notes)
        return _escape_lines([*lines, self.heading, self.status_line])

    def __str__(self) -> str:
        headers, rows = self.build_support_table()
        return (
            f"{text.format_table(headers, rows)}\n\n{self.format_summary()}"
            if rows
            else self.format_summary()
        )

    def format_markdown(self) -> str:
        """Return only the support table, which contains no machine-specific detail."""
        headers, rows = self.build_support_table()
        lines = [f"| {' | '.join(row)} |" for row in (headers, ["---"] * len(headers), *rows)]
        return "\n".join(lines) + "\n"

    def write_html(self, path: Path) -> None:
        """Write a self-contained HTML page to `path`."""
        from hal.tools.pages import write_page

        title = f"Conformance of {self.subject.backend}"
        write_page(path, "conformance/templates/report.html", title=title, report=self)


def _format_cell(counts: Counter[str]) -> str:
    if counts["failed"] or counts["known"]:
        return "FAILS" if counts["failed"] else "known failure"
    return "no" if set(counts) == {"declined"} else "some" if counts["declined"] else "yes"


def _escape_lines(lines: Iterable[str]) -> str:
    return "\n".join(
        text.escape_control_characters(part) for line in lines for part in line.split("\n")
    )
