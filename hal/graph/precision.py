"""Builds a variant of a model without the precision loss that the model itself permits."""

import onnx_ir as ir

from hal.graph.passes.accuracy_level import reset_accuracy_levels
from hal.graph.passes.base import run_passes
from hal.graph.passes.float16_widening import widen_float16


def create_exact_model(model: ir.Model) -> ir.Model | None:
    """Return a copy that computes float16 values and MatMulNBits in float32.

    Its inputs and outputs keep their names and types. Returns None if nothing would change.
    """
    exact = model.clone()
    return exact if run_passes(exact, [reset_accuracy_levels, widen_float16]) else None
