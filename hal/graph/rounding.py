"""Estimates how much rounding can change a model's outputs, by perturbing weights and inputs.

Two correct backends differ by more on an ill-conditioned model. `verify` and the automatic backend
selection derive their tolerances from this estimate.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import numpy as np
import onnx_ir as ir

from hal.compare import Difference, Tolerance, compare_values
from hal.graph.value_info import get_constant

Key = TypeVar("Key")

_MAX_PARAMETER_SIZE = 4
"""A constant of up to this many elements is a parameter, such as Resize's scales, not a weight."""
_SCALE_PERTURBATION = 2**-8
"""The maximum relative change of a quantization scale."""


class RoundingEstimator:
    """Perturbs floats by about one ULP, at the precision that backends may use.

    An output change above `max_relative_error` counts as a discontinuity, such as two scores that
    swap ranks, and is left out of the estimate.
    """

    def __init__(self, *, allow_fp16: bool, max_relative_error: float = math.inf) -> None:
        self._allow_fp16 = allow_fp16
        self._max_relative_error = max_relative_error
        self._rng = np.random.default_rng(0)

    def estimate_errors(
        self,
        run: Callable[[dict[Key, Any]], Mapping[Key, Any]],
        inputs: Mapping[Key, Any],
        baseline: Mapping[Key, Any],
    ) -> dict[Key, float]:
        """Call `run` on perturbed `inputs`, and return each output's largest absolute change.

        `baseline` has the unperturbed outputs. To include the weights' effect, `run` executes a
        result of `perturb_model`. The change is 0 for an output that `run` omits.
        """
        outputs = run({name: self._perturb_value(value) for name, value in inputs.items()})
        errors = dict.fromkeys(baseline, 0.0)
        for name in baseline.keys() & outputs.keys():
            change = compare_values(outputs[name], baseline[name], Tolerance())
            if self.may_be_rounding(change):
                errors[name] = math.inf if change.problem else change.max_error
        return errors

    def may_be_rounding(self, difference: Difference) -> bool:
        """Return whether `difference` is within `max_relative_error`. A new shape is infinite."""
        relative_error = math.inf if difference.problem else difference.relative_error
        return relative_error <= self._max_relative_error

    def perturb_model(self, model: ir.Model) -> ir.Model:
        """Return a copy of `model` with perturbed weights and activation scales."""
        perturbed_model = model.clone()
        scale_factors: dict[bytes, float] = {}  # Equal scales, as in a Q-DQ pair, must stay equal.
        for value in perturbed_model.graph.initializers.values():
            if (array := get_constant(value)) is None or array.dtype.kind != "f":
                continue
            if _is_activation_scale(value):
                factor = 1 + _SCALE_PERTURBATION * self._rng.uniform(-1, 1)
                scale = array * scale_factors.setdefault(array.tobytes(), factor)
                value.const_value = ir.tensor(np.asarray(scale))
            elif array.size > _MAX_PARAMETER_SIZE:
                value.const_value = ir.tensor(self._perturb_value(array))
        return perturbed_model

    def _perturb_value(self, value: Any) -> Any:
        """Return a perturbed copy of a float array, and any other value unchanged."""
        if not isinstance(value, np.ndarray) or value.dtype.kind != "f":
            return value
        epsilon = float(np.finfo(np.float16 if self._allow_fp16 else value.dtype).eps)
        if (value == np.trunc(value)).all() and np.abs(value).max(initial=0) <= 2 / epsilon:
            return value  # No backend rounds small integers, such as a mask or token ids.
        signs = self._rng.integers(-1, 2, value.shape, np.int8).astype(value.dtype)
        with np.errstate(over="ignore", invalid="ignore"):
            return np.where(np.isfinite(value), value + value * (signs * epsilon), value)


def _is_activation_scale(value: ir.Value) -> bool:
    """Return whether `value` scales a computed tensor. A weight's scale decides no rounding."""
    return any(
        index == 1
        and node.op_type in ("QuantizeLinear", "DequantizeLinear")
        and get_constant(node.inputs[0]) is None
        for node, index in value.uses()
    )
