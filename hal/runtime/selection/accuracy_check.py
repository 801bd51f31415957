"""Checks that a candidate plan of automatic selection matches the outputs of the CPU."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import onnx_ir as ir

from hal.compare import Difference, Tolerance, compare_values, get_tolerance
from hal.compilation.request import BenchmarkRequired, CompileRequest
from hal.errors import HalError, ModelError, UnsupportedError, format_names
from hal.graph.model import Model
from hal.graph.passes.constant_folding import is_random
from hal.graph.precision import create_exact_model
from hal.graph.rounding import RoundingEstimator
from hal.graph.view import get_user_name
from hal.planning.plan import StaticShapesRequired
from hal.runtime.selection.trial_program import ProgramLoader, TrialProgram

_ROUNDING_MARGIN = 5
"""An error counts as rounding up to this multiple of the `RoundingEstimator`'s estimate."""
_MAX_RELATIVE_ERROR = 0.25
"""An error above this share of an output's largest value never counts as rounding."""
_MAX_ESTIMATE_COUNT = 3


class AccuracyChecker:
    """Compares programs with `baseline`, the program of `request`, on a model's first `inputs`."""

    def __init__(
        self,
        request: CompileRequest,
        load_program: ProgramLoader[TrialProgram],
        baseline: TrialProgram,
        inputs: Sequence[Any],
    ) -> None:
        self._load_program = load_program
        self._request, self._model = request, request.model
        self._samples = [(inputs, baseline.run(inputs))]
        with suppress(HalError):  # first inputs are often zeros, which hide most backend bugs
            noisy_inputs = list(map(_randomize_if_uniform, inputs))
            if any(new is not old for new, old in zip(noisy_inputs, inputs, strict=True)):
                self._samples.append((noisy_inputs, baseline.run(noisy_inputs)))
        self._estimator = RoundingEstimator(
            allow_fp16=request.options.allow_fp16, max_relative_error=_MAX_RELATIVE_ERROR
        )
        self._estimate_count = 0
        self._rounding_errors = np.zeros((len(self._samples), len(self._model.interface.outputs)))
        """The largest estimated rounding error so far, by sample index and output index."""

    def find_mismatch(self, program: TrialProgram) -> str | None:
        """Return why the outputs of `program` cannot be accepted, or None if they can."""
        for sample_index, (inputs, _) in enumerate(self._samples):
            for index, actual in enumerate(program.run(inputs)):
                while not (difference := self._compare_output(actual, sample_index, index)).ok:
                    nodes = self._model.load_graph().graph
                    if random_nodes := [get_user_name(node) for node in nodes if is_random(node)]:
                        names = format_names(random_nodes, 2)
                        return f"it cannot be checked, since {names} draw random numbers"
                    may_be_rounding = self._estimator.may_be_rounding(difference)
                    if not may_be_rounding or self._estimate_count == _MAX_ESTIMATE_COUNT:
                        name = self._model.interface.outputs[index].name
                        return f"output {name!r} differs from the CPU's: {difference}"
                    self._estimate_rounding_errors()
        return None

    def _compare_output(self, actual: Any, sample_index: int, index: int) -> Difference:
        """Compare output `index` with the baseline's, and on a mismatch with the exact model's."""
        compare = partial(self._compare_with_tolerance, actual, sample_index, index)
        difference = compare(self._samples[sample_index][1][index])
        if difference.ok or not self._exact_outputs:
            return difference
        exact_difference = compare(self._exact_outputs[sample_index][index])
        return exact_difference if exact_difference.ok else difference

    def _compare_with_tolerance(
        self, actual: Any, sample_index: int, index: int, expected: Any
    ) -> Difference:
        tolerance = get_tolerance(
            expected,
            allow_fp16=self._request.options.allow_fp16,
            quantized=bool(self._model.interface.outputs[index].quant),
        )
        difference = compare_values(actual, expected, tolerance)
        must_be_equal = tolerance == Tolerance()  # plain integers, such as labels
        if difference.ok or must_be_equal or not self._estimator.may_be_rounding(difference):
            return difference
        rounding_error = float(self._rounding_errors[sample_index, index])
        absolute = max(tolerance.absolute, _ROUNDING_MARGIN * rounding_error)
        return compare_values(actual, expected, tolerance.model_copy(update={"absolute": absolute}))

    @cached_property
    def _exact_outputs(self) -> list[list[Any]]:
        """The exact model's outputs for each sample, or an empty list if there is no such model.

        The baseline is the inaccurate side if it overflows float16 or rounds activations to int8.
        """
        if (exact_model := create_exact_model(self._model.load_graph())) is not None:
            with (
                suppress(ModelError, UnsupportedError),
                closing(self._compile_variant(exact_model)) as program,
            ):
                return [program.run(inputs) for inputs, _ in self._samples]
        return []

    def _estimate_rounding_errors(self) -> None:
        """Run another perturbed model on the baseline's backends, and update `_rounding_errors`."""
        self._estimate_count += 1
        program = self._compile_variant(self._estimator.perturb_model(self._model.load_graph()))

        def run_indexed(inputs: dict[int, Any]) -> dict[int, Any]:
            return dict(enumerate(program.run(list(inputs.values()))))

        with closing(program), suppress(HalError):
            for maxima, (inputs, outputs) in zip(self._rounding_errors, self._samples, strict=True):
                errors = self._estimator.estimate_errors(
                    run_indexed, dict(enumerate(inputs)), dict(enumerate(outputs))
                )
                np.maximum(maxima, list(errors.values()), out=maxima)

    def _compile_variant(self, graph: ir.Model) -> TrialProgram:
        """Compile a modified copy of the model for the baseline's backends, without the cache."""
        model = Model(self._model.name, self._model.interface, graph)
        options = self._request.options.model_copy(update={"cache": False})
        request = CompileRequest.create(model, options)
        program = self._load_program(replace(request, backend_order=self._request.backend_order))
        if isinstance(program, StaticShapesRequired | BenchmarkRequired):
            raise UnsupportedError(f"a variant of {model.name} needs static shapes")
        return program


def _randomize_if_uniform(value: Any) -> Any:
    """Return random data in place of an array whose elements are all equal, or else `value`."""
    if not isinstance(value, np.ndarray) or (value.dtype.kind != "f" and value.itemsize > 1):
        return value  # wide integers are mostly indices and sizes
    if value.size <= 4 or value.dtype.kind not in "fiu" or np.ptp(value) != 0:
        return value
    noise = np.random.default_rng(0).random(value.shape)
    return np.asarray(value + noise if value.dtype.kind == "f" else noise * 127, value.dtype)
