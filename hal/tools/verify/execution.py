"""Compiles and runs the temporary models that `verify` derives from the user's."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from hal.errors import HalError, HalWarning
from hal.graph.model import Model
from hal.graph.precision import create_exact_model
from hal.runtime.compiled_model import CompiledModel, compile

Values = dict[str, Any]
"""Inputs or outputs by name."""


def compile_uncached(model: Model, options: Mapping[str, Any]) -> CompiledModel:
    """Compile `model` without the cache, and without warnings about the placement."""
    with warnings.catch_warnings(action="ignore", category=HalWarning):
        return compile(model, cache=False, **options)


def try_run(compiled: CompiledModel, inputs: Values) -> Values:
    """Return the outputs, or an empty dict if the run fails, as it may on perturbed inputs."""
    try:
        return compiled.run(inputs)
    except HalError:
        return {}


def run_exact_model(model: Model, inputs: Any, options: Mapping[str, Any]) -> Values:
    """Return the outputs with float16 values and MatMulNBits computed in float32.

    The result is empty if the model has neither, or if that variant does not run.
    """
    if (graph := create_exact_model(model.load_graph())) is not None:
        exact_model = Model(model.name, model.interface, graph)
        with suppress(HalError), compile_uncached(exact_model, options) as compiled:
            return compiled.run(inputs)
    return {}
