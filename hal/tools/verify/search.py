"""Runs subgraphs on the tested and the trusted side, to separate incorrect nodes from rounding."""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from functools import cache, partial
from typing import Any

import numpy as np

from hal.compare import Difference, Tolerance, compare_values, get_tolerance
from hal.descriptors import is_float
from hal.errors import BackendError, HalError, UnsupportedError, format_names
from hal.graph.model import Model
from hal.graph.passes.constant_folding import is_random
from hal.graph.rounding import RoundingEstimator
from hal.graph.value_info import get_constant
from hal.graph.view import Op, get_user_name
from hal.runtime.compiled_model import CompiledModel
from hal.tools.progress import track_progress
from hal.tools.verify.execution import Values, try_run
from hal.tools.verify.failure import Failure
from hal.tools.verify.subgraphs import Subgraph, SubgraphCompiler

_SAFETY_FACTOR = 10
"""An error of up to this multiple of the estimated rounding error counts as rounding."""
_ACCURACY_LEVEL_FACTOR = 2
"""MatMulNBits may have this multiple of the trusted side's error."""
_MAX_TIE_FRACTION = 0.02
"""The fraction of a quantizer's results that may round to the other side of a tie."""
_FUSION_WINDOW_SIZE = 16
"""Operators within this distance in execution order are also checked together."""
_FLOAT16_MAX = 65504
_CAST_OP_TYPES = {"Cast", "CastLike"}
_STEP_FUNCTION_OP_TYPES = {"Ceil", "Floor", "Mod", "Round", "Sign"}
_QUANTIZER_NAME_PARTS = ("Quantize", "QLinear", "QGemm", "QAttention")


class FailureSearch:
    """Searches one placement for a failure on `inputs`. Call `find_node_failure` first."""

    def __init__(self, subgraphs: SubgraphCompiler, inputs: Values, *, allow_fp16: bool) -> None:
        self.stepwise_outputs: Values = {}
        """The trusted side's outputs when each operator runs alone, once all have been checked."""
        self.overflowing_ops: set[Op] = set()
        """Operators whose float16 result overflows on the trusted side when they run alone."""
        self.unchecked_nodes: list[str] = []
        """Nodes that their backend supports only together with others."""
        self._subgraphs, self._ops = subgraphs, subgraphs.ops
        self._inputs = inputs
        self._allow_fp16 = allow_fp16
        self._skipped_ops = {op for op in self._ops if is_random(op.node)}
        """Operators that run only on the trusted side."""
        self._accumulated_errors: dict[str, float] = {}
        """For each value, the error of running the tested side's operators one by one."""
        self._estimator = RoundingEstimator(allow_fp16=allow_fp16)

    def find_node_failure(self) -> Failure | None:
        """Return the first operator that is incorrect alone, or when fused with its neighbors.

        Each operator runs on the trusted side's values, and on the tested side's own. The latter
        are the expected results of a fused window, even if rounding or random numbers have made
        them diverge from the trusted side's.
        """
        trusted_values, tested_values = dict(self._inputs), dict(self._inputs)
        for index, _ in enumerate(track_progress(self._ops, "Checking nodes")):
            if failure := self._check_op(index, trusted_values, tested_values):
                return failure
            end = index + 1
            trusted_values = self._subgraphs.select_live_values(trusted_values, end)
            if end % _FUSION_WINDOW_SIZE == 0 or end == len(self._ops):
                start = max(0, index // _FUSION_WINDOW_SIZE - 1) * _FUSION_WINDOW_SIZE
                check_range = partial(self._check_fusion, tested_values)
                if failure := self._bisect_range(start, end, check_range, _is_discontinuous):
                    return failure
                next_start = end - _FUSION_WINDOW_SIZE
                tested_values = self._subgraphs.select_live_values(tested_values, next_start)
        self.stepwise_outputs = trusted_values
        return None

    def find_range_failure(self) -> Failure | None:
        """Return the shortest range of operators that is incorrect when compiled as one graph."""
        return self._bisect_range(0, len(self._ops), self._check_range)

    def list_random_nodes(self) -> list[str]:
        """Return the names of the nodes that generate random numbers."""
        return [get_user_name(op.node) for op in self._ops if is_random(op.node)]

    def is_rounding_error(self, differences: Mapping[str, Difference], expected: Values) -> bool:
        """Return whether rounding in correct operators accounts for the outputs' `differences`.

        The bound is the larger of the error that accumulated operator by operator, and the
        model's response to perturbed weights and inputs.
        """
        subgraph = self._subgraphs.extract_range(0, len(self._ops), self._inputs)
        perturbed_graph = self._estimator.perturb_model(subgraph.model.load_graph())
        model = Model(subgraph.model.name, subgraph.model.interface, perturbed_graph)
        with self._subgraphs.compile_trusted(model) as compiled:
            run = partial(try_run, compiled)
            estimates = self._estimator.estimate_errors(run, subgraph.inputs, expected)
        quantized_names = {output.name for output in self._subgraphs.graph.outputs if output.quant}
        for name, difference in differences.items():
            estimate = max(estimates[name], self._accumulated_errors.get(name, 0))
            max_error = max(int(name in quantized_names), _SAFETY_FACTOR * estimate)
            is_finite_error = difference.max_error and not _is_categorical(difference)
            error = difference.max_error if is_finite_error else math.inf
            if not difference.ok and error > max_error:
                return False
        return True

    def _check_op(
        self, index: int, trusted_values: Values, tested_values: Values
    ) -> Failure | None:
        """Check the operator at `index` alone, and add each side's results to its values."""
        op = self._ops[index]
        subgraph = self._subgraphs.extract_range(index, index + 1, trusted_values)
        with ExitStack() as stack:
            trusted = tested = stack.enter_context(self._subgraphs.compile_trusted(subgraph.model))
            expected = trusted.run(subgraph.inputs)
            try:
                if op not in self._skipped_ops:
                    tested = stack.enter_context(self._subgraphs.compile_tested(subgraph))
                actual = expected if tested is trusted else tested.run(subgraph.inputs)
            except UnsupportedError:
                tested, actual = trusted, expected
                self.unchecked_nodes.append(get_user_name(op.node))
                self._skipped_ops.add(op)
            except BackendError as error:
                return self._create_crash_failure(subgraph, expected, error)
            for name, value in expected.items():
                difference = self._compare_op_output(subgraph, trusted, name, actual[name], value)
                if difference.ok:
                    continue
                exact = self._subgraphs.run_exact(subgraph).get(name, value)
                if not self._matches_exact(op, actual[name], value, exact):
                    return self._create_failure(subgraph, expected, difference, actual[name])
                expected[name] = exact
            # This run fails once rounding has changed a data-dependent size.
            results = try_run(tested, {name: tested_values[name] for name in subgraph.inputs})
        if _has_float16_inf(expected) and not _has_float16_inf(subgraph.inputs):
            self.overflowing_ops.add(op)
        trusted_values |= expected
        tested_values |= dict.fromkeys(expected) | results
        for name, value in expected.items():
            self._accumulated_errors[name] = _measure_error(tested_values[name], value)
        return None

    def _compare_op_output(
        self, subgraph: Subgraph, trusted: CompiledModel, name: str, actual: Any, expected: Any
    ) -> Difference:
        """Compare the output `name` of a single operator, allowing for its kind of rounding."""
        (op,) = subgraph.ops
        tolerance = get_tolerance(expected, allow_fp16=self._allow_fp16)
        difference = compare_values(actual, expected, tolerance)
        if difference.ok or _is_categorical(difference):
            return difference
        if not tolerance.of_largest:  # An integer type. A quantized value may differ by one step.
            may_be_ties = difference.wrong <= 1 + _MAX_TIE_FRACTION * difference.count
            max_steps = int(op.quantized or (may_be_ties and _is_quantizer(op)))
            return compare_values(actual, expected, Tolerance(absolute=max_steps))
        if op.type in _CAST_OP_TYPES | _STEP_FUNCTION_OP_TYPES:
            return difference
        # With cancellation, a sum depends on the order of its terms on any backend.
        run = partial(try_run, trusted)
        estimate = self._estimator.estimate_errors(run, subgraph.inputs, {name: expected})[name]
        absolute = _SAFETY_FACTOR * estimate if math.isfinite(estimate) else 0.0
        return compare_values(actual, expected, tolerance.model_copy(update={"absolute": absolute}))

    def _matches_exact(self, op: Op, actual: Any, expected: Any, exact: Any) -> bool:
        """Return whether `actual` matches the float32 result `exact`, although not `expected`."""
        tolerance = get_tolerance(exact, allow_fp16=self._allow_fp16)
        if op.type == "MatMulNBits":  # Each backend may round its activations differently.
            absolute = _ACCURACY_LEVEL_FACTOR * _measure_error(expected, exact)
            tolerance = tolerance.model_copy(update={"absolute": absolute})
        return compare_values(actual, exact, tolerance).ok

    def _bisect_range(
        self,
        start: int,
        end: int,
        check_range: Callable[[int, int], Failure | None],
        is_exempt: Callable[[Op], bool] = lambda op: False,
    ) -> Failure | None:
        """Shrink a range that fails `check_range`, first from its end and then from its start.

        A minimal range that contains an exempt operator is not a failure.
        """
        check, indices = cache(check_range), range(end + 1)
        if not check(start, end):
            return None
        end = bisect_left(indices, True, start + 1, key=lambda index: bool(check(start, index)))
        start = bisect_left(indices, True, start + 1, end, key=lambda i: not check(i, end)) - 1
        failure = None if any(map(is_exempt, self._ops[start:end])) else check(start, end)
        if failure:
            failure.spans_nodes = True
            names = format_names(get_user_name(op.node) for op in self._ops[start : end - 1])
            failure.problem += f". It is correct alone, and incorrect when compiled after {names}"
        return failure

    def _check_fusion(self, tested_values: Values, start: int, end: int) -> Failure | None:
        """Compare operators compiled together with the same ones run alone, on the tested side."""
        ops = [op for op in self._ops[start:end] if op not in self._skipped_ops]
        if len(ops) < 2:
            return None
        with suppress(HalError), ExitStack() as stack:  # Rounding may have made a size invalid.
            subgraph = self._subgraphs.extract_range(start, end, tested_values, ops)
            names = (desc.name for desc in subgraph.model.outputs)
            expected = {n: tested_values[n] for n in names if tested_values.get(n) is not None}
            tested = stack.enter_context(self._subgraphs.compile_tested(subgraph))
            actual = tested.run(subgraph.inputs)
            for name, value in expected.items():
                tolerance = self._get_range_tolerance(value)
                if not tolerance.of_largest or compare_values(actual[name], value, tolerance).ok:
                    continue
                estimate = self._estimator.estimate_errors(tested.run, subgraph.inputs, actual)[
                    name
                ]
                difference = compare_values(
                    actual[name], value, self._get_range_tolerance(value, estimate)
                )
                if difference.wrong <= _MAX_TIE_FRACTION * difference.count:
                    continue
                # A fusion may skip a float16 intermediate that overflows between separate nodes.
                exact = self._subgraphs.run_exact(subgraph).get(name, value)
                if not compare_values(actual[name], exact, tolerance).ok:
                    return self._create_failure(subgraph, expected, difference, actual[name])
        return None

    def _check_range(self, start: int, end: int) -> Failure | None:
        """Compare operators compiled together on the tested side with the trusted side."""
        subgraphs, values = self._subgraphs, dict(self._inputs)
        if start:
            values |= subgraphs.run_trusted(subgraphs.extract_range(0, start, values))
        subgraph = subgraphs.extract_range(start, end, values)
        expected = subgraphs.run_trusted(subgraph)
        try:
            with subgraphs.compile_tested(subgraph) as tested:
                actual = tested.run(subgraph.inputs)
        except BackendError as error:
            return self._create_crash_failure(subgraph, expected, error)
        for name, value in expected.items():
            tolerance = self._get_range_tolerance(value, self._accumulated_errors[name])
            difference = compare_values(actual[name], value, tolerance)
            if difference.ok:
                continue
            exact = subgraphs.run_exact(subgraph).get(name, value)
            if not compare_values(actual[name], exact, tolerance).ok:
                return self._create_failure(subgraph, expected, difference, actual[name])
        return None

    def _get_range_tolerance(self, expected: Any, rounding_error: float = 0.0) -> Tolerance:
        """Return the tolerance for an output of several operators that are compiled together."""
        tolerance = get_tolerance(expected, allow_fp16=self._allow_fp16)
        return Tolerance(
            of_largest=_SAFETY_FACTOR * tolerance.of_largest,
            absolute=_SAFETY_FACTOR * rounding_error,
        )

    def _create_crash_failure(
        self, subgraph: Subgraph, expected: Values, error: BackendError
    ) -> Failure:
        return self._create_failure(subgraph, expected, Difference(ok=False, problem=str(error)))

    def _create_failure(
        self, subgraph: Subgraph, expected: Values, difference: Difference, actual: Any = None
    ) -> Failure:
        """Attribute `difference` to the last operator of `subgraph`."""
        constants = map(get_constant, subgraph.model.load_graph().graph.initializers.values())
        values = (*subgraph.inputs.values(), *expected.values(), *constants)
        exceeds_float16 = max(map(_get_max_magnitude, values)) > _FLOAT16_MAX
        is_saturated = _get_max_magnitude(actual) == _FLOAT16_MAX
        uses_float16 = self._allow_fp16 or getattr(actual, "dtype", None) == np.float16
        op = subgraph.ops[-1]
        return Failure(
            model=subgraph.model,
            inputs=subgraph.inputs,
            expected=expected,
            options=self._subgraphs.get_tested_options(subgraph),
            problem=str(difference),
            backend=self._subgraphs.backend_by_op[op],
            node=get_user_name(op.node),
            op_type=op.type,
            fp16_overflow=(
                (exceeds_float16 and (is_saturated or difference.new_inf + difference.new_nan > 0))
                or not self.overflowing_ops.isdisjoint(subgraph.ops)
                or (uses_float16 and difference.new_inf + difference.lost_inf > 0)
            ),
            new_nan=bool(difference.new_nan),
        )


def _is_categorical(difference: Difference) -> bool:
    """Return whether `difference` is a wrong type or shape, or a new NaN or infinity."""
    return bool(difference.problem or difference.new_nan or difference.new_inf)


def _is_quantizer(op: Op) -> bool:
    return any(part in op.type for part in _QUANTIZER_NAME_PARTS)


def _is_discontinuous(op: Op) -> bool:
    """Return whether a change of one ULP in an input can change an output by a whole step."""
    float_inputs, float_outputs = (
        [is_float(np.dtype(operand.desc.dtype)) for operand in operands if operand]
        for operands in (op.inputs, op.outputs)
    )
    is_discrete = op.type in _STEP_FUNCTION_OP_TYPES or not all(float_outputs)
    reads_floats = any(float_inputs) and op.type not in ("Shape", "Size")
    return (reads_floats and is_discrete) or op.quantized or _is_quantizer(op)


def _measure_error(actual: Any, expected: Any) -> float:
    """Return the largest absolute error, or infinity if the types or shapes differ."""
    difference = compare_values(actual, expected, Tolerance())
    return math.inf if difference.problem else difference.max_error


def _has_float16_inf(values: Values) -> bool:
    return any(
        getattr(value, "dtype", None) == np.float16 and np.isinf(value).any()
        for value in values.values()
    )


def _get_max_magnitude(value: Any) -> float:
    """Return the largest finite magnitude in a float array, and 0 for any other value."""
    if not isinstance(value, np.ndarray) or not is_float(value.dtype):
        return 0.0
    return float(np.abs(value[np.isfinite(value)]).max(initial=0))
