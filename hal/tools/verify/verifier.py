"""The steps of `hal.verify`: run both sides, compare, search for the cause, and report it."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hal.compare import Difference, Tolerance, compare_values, get_tolerance
from hal.errors import BackendError, OptionError, format_names
from hal.formats.loading import ModelInput, load
from hal.graph.model import Model
from hal.options import Options
from hal.planning.plan import Plan
from hal.registry.discovery import get_backends
from hal.runtime.compiled_model import compile, get_runner
from hal.storage.output_paths import check_inputs_preserved
from hal.tools.progress import show_elapsed_time
from hal.tools.verify.diagnosis import (
    find_failing_backend,
    find_unoptimized_hints,
    is_deterministic,
)
from hal.tools.verify.execution import Values, run_exact_model
from hal.tools.verify.failure import Failure
from hal.tools.verify.report import Report
from hal.tools.verify.reproducer import (
    check_reproducer_directory,
    list_reproducer_paths,
    write_reproducer,
)
from hal.tools.verify.search import FailureSearch
from hal.tools.verify.subgraphs import SubgraphCompiler


def verify(
    model: ModelInput,
    inputs: Any = None,
    *,
    trusted: str | Sequence[str] | None = None,
    every_node: bool = False,
    output: str | os.PathLike[str] | None = None,
    **options: Any,
) -> Report:
    """Run `model` as `compile` would under `options`, and compare it with trusted backends.

    Args:
        model: Anything that `hal.load` accepts.
        inputs: The inputs, as for `CompiledModel.run`.
        trusted: The backends that compute the expected values. The default is cpu, or reference
            if the whole plan is on cpu.
        every_node: Check each node alone even if the model's outputs match.
        output: The directory for the reproducer of a failure. The default is a temporary one.

    Returns:
        A report with each output's error and, on a failure, the first incorrect node.
    """
    parsed_options = Options.parse(options)
    if output is not None:
        check_reproducer_directory(Path(output))
    verifier = _Verifier(load(model, cache=parsed_options.cache), inputs, options, trusted)
    failure = verifier.find_failure(every_node)
    if failure is None:
        return verifier.report
    return verifier.report_failure(failure, Path(output) if output else None)


class _Verifier:
    """Holds the outputs of both sides, and the report that the later steps extend."""

    def __init__(
        self,
        model: Model,
        inputs: Any,
        options: dict[str, Any],
        trusted: str | Sequence[str] | None,
    ) -> None:
        self._model, self._options = model, Options.parse(options)
        self._run_error: str | None = None
        with show_elapsed_time("Running the placement"), compile(model, **options) as compiled:
            runner = get_runner(compiled)
            values = runner.prepare_inputs(inputs)
            self._feed = {d.name: v for d, v in zip(runner.engine.inputs, values, strict=True)}
            try:
                self._actual = compiled.run(inputs)
            except BackendError as error:
                self._actual, self._run_error = {}, str(error)
            self._plan = compiled.plan
        trusted = trusted or _get_default_trusted_backends(self._plan.backends)
        self._trusted_backends = Options.parse({"backends": trusted}).backends or ()
        trusted_options = {"backends": self._trusted_backends, "shapes": self._options.shapes}
        with (
            show_elapsed_time("Running the trusted backends"),
            compile(model, cache=self._options.cache, **trusted_options) as compiled,
        ):
            self._expected, trusted_plan = compiled.run(inputs), compiled.plan
        self.report = Report(
            ok=True,
            backends=self._plan.backends,
            trusted=trusted_plan.backends,
            outputs=self._compare_outputs(self._actual, self._expected),
            notes=[self._run_error] if self._run_error else [],
        )
        if nodes := _list_self_compared_nodes(self._plan, trusted_plan):
            self._add_note(f"these ran on the same backend on both sides: {format_names(nodes)}")
        if not (self._run_error or _are_all_ok(self.report.outputs)):
            with show_elapsed_time("Running the trusted backends in float32"):
                self._apply_exact_outputs(run_exact_model(model, inputs, trusted_options))

    def find_failure(self, every_node: bool) -> Failure | None:
        """Return the cause of a mismatch, or None if the tested backends are correct."""
        outputs_match = _are_all_ok(self.report.outputs)
        if outputs_match and not every_node:
            return None
        subgraphs = SubgraphCompiler(self._model, self._options, self._plan, self._trusted_backends)
        search = FailureSearch(subgraphs, self._feed, allow_fp16=self._options.allow_fp16)
        failure = search.find_node_failure()
        if names := dict.fromkeys(search.unchecked_nodes):
            self._add_note(f"these nodes cannot run alone: {format_names(names)}")
        if failure or (not self._run_error and (outputs_match or self._explain_mismatch(search))):
            return failure
        if self._is_trusted_optimizer_fault(search):
            self._add_note(
                f"the trusted side ({format_names(self.report.trusted)}) has an optimizer fault: "
                "its outputs match the placement's when run node by node, but not as one graph"
            )
            return None
        with show_elapsed_time("Checking node ranges"):
            failure = search.find_range_failure()
        return failure or self._create_model_failure(subgraphs.backends)

    def report_failure(self, failure: Failure, directory: Path | None) -> Report:
        """Diagnose `failure`, write its reproducer to `directory`, and return the final report."""
        with show_elapsed_time("Checking the optimizer"):
            self._diagnose_optimizer(failure)
        if directory:
            try:
                check_inputs_preserved(list_reproducer_paths(directory), self._model.source_files)
            except OptionError:  # The model is the earlier reproducer in `directory`.
                self._add_note(
                    f"{directory} contains the model, so the reproducer is in a new directory"
                )
                directory = None
        if failure.node is not None:
            exclude = {backend: list(names) for backend, names in self._options.exclude.items()}
            exclude.setdefault(failure.backend, []).append(failure.node)
            self._update_report(exclude=exclude)
        self._update_report(
            ok=False,
            first_bad_node=failure.node,
            bad_op_type=failure.op_type,
            bad_backend=failure.backend,
            problem=failure.problem,
            fp16_overflow=failure.fp16_overflow,
            new_nan=failure.new_nan,
        )
        return write_reproducer(failure, self.report, directory)

    def _update_report(self, **fields: Any) -> None:
        self.report = self.report.model_copy(update=fields)

    def _add_note(self, note: str) -> None:
        self._update_report(notes=[*self.report.notes, note])

    def _compare_outputs(self, actual: Values, expected: Values) -> dict[str, Difference]:
        allow_fp16 = self._options.allow_fp16
        return {
            name: compare_values(actual[name], value, get_tolerance(value, allow_fp16=allow_fp16))
            if name in actual
            else Difference(ok=False, problem="the run failed")
            for name, value in expected.items()
        }

    def _apply_exact_outputs(self, exact: Values) -> None:
        """Expect `exact` where the trusted side differs from it and the placement is closer."""
        actual, expected = self._actual, self._expected
        errors = {
            name: difference
            for name, difference in self._compare_outputs(expected, exact).items()
            if not difference.ok
            and _rank_error(actual[name], exact[name]) < _rank_error(actual[name], expected[name])
        }
        if not errors:
            return
        overflows = any(difference.new_inf or difference.new_nan for difference in errors.values())
        cause = "float16 overflows" if overflows else "float16 or accuracy_level loses precision"
        first_name = next(iter(errors))
        problem = (
            f"the trusted side ({format_names(self.report.trusted)}) is the inexact one, because "
            f"{cause} there. Its float32 result was used for {format_names(errors)}. Without it, "
            f"in {first_name!r}: {self.report.outputs[first_name]}"
        )
        self._expected = expected | {name: exact[name] for name in errors}
        self._update_report(
            outputs=self._compare_outputs(actual, self._expected),
            inexact_trusted=True,
            fp16_overflow=overflows,
            problem=problem,
        )
        self._add_note(problem)

    def _explain_mismatch(self, search: FailureSearch) -> bool:
        """Add a note and return True if correct nodes can account for the outputs' errors."""
        if names := search.list_random_nodes():
            self._add_note(f"cannot compare outputs: {format_names(names)} generate random numbers")
        elif search.is_rounding_error(self.report.outputs, self._expected):
            self._add_note(
                "every node is correct on correct inputs, and the outputs' errors are within "
                "this model's estimated rounding error on these inputs"
            )
        else:
            return False
        return True

    def _is_trusted_optimizer_fault(self, search: FailureSearch) -> bool:
        """Return whether the trusted side matches the placement when it runs node by node."""
        if not self._actual or search.overflowing_ops:  # A fusion may avoid an overflow.
            return False
        expected = {name: search.stepwise_outputs.get(name) for name in self._actual}
        return _are_all_ok(self._compare_outputs(self._actual, expected))

    def _create_model_failure(self, backends: list[str]) -> Failure:
        """Describe a failure that only the complete model shows."""
        mismatches = (f"output {n!r}: {d}" for n, d in self.report.outputs.items() if not d.ok)
        failure = Failure(
            model=self._model,
            inputs={desc.name: self._feed[desc.name] for desc in self._model.inputs},
            expected=self._expected,
            options=self._options.model_dump(exclude={"cache"}) | {"backends": backends},
            problem=self._run_error or "; ".join(mismatches),
            spans_nodes=True,
        )
        failure.backend = find_failing_backend(failure, self._trusted_backends)
        return failure

    def _diagnose_optimizer(self, failure: Failure) -> None:
        """If `failure` depends on the graph's context, report an optimizer fault or a race."""
        hints = find_unoptimized_hints(failure, failure.backend)
        if not hints and (failure.fp16_overflow or not failure.spans_nodes):
            return
        if is_deterministic(failure):
            self._update_report(optimizer_fault=True, hints=hints)
        else:
            self._add_note("repeated runs on the same inputs differ: suspect a race")


def _are_all_ok(differences: dict[str, Difference]) -> bool:
    return all(difference.ok for difference in differences.values())


def _rank_error(actual: Any, expected: Any) -> tuple[int, float]:
    """Return a sort key: the count of mismatched non-finite elements, then the largest error."""
    difference = compare_values(actual, expected, Tolerance(absolute=math.inf))
    return difference.wrong, difference.max_error


def _get_default_trusted_backends(tested_backends: list[str]) -> list[str]:
    if not any(backend.name == "cpu" for backend in get_backends("cpu")):
        return ["reference"]
    is_on_cpu = "cpu" in tested_backends and {*tested_backends} <= {"cpu", "reference"}
    return ["reference", "cpu"] if is_on_cpu else ["cpu", "reference"]


def _list_self_compared_nodes(tested_plan: Plan, trusted_plan: Plan) -> list[str]:
    """Return the nodes that have the same backend in both plans, and so are not verified."""
    tested = {(part.backend, node) for part in tested_plan.partitions for node in part.nodes}
    return [
        node
        for part in trusted_plan.partitions
        for node in part.nodes
        if (part.backend, node) in tested
    ]
