"""`MLGraphBuilder`: records one operator for each call, and compiles the graph."""

from __future__ import annotations

import asyncio
from collections.abc import Mapping

import onnx_ir as ir

from hal.errors import DeviceLostError
from hal.graph.model import Model
from hal.runtime.compiled_model import compile
from hal.webnn.context import MLContext
from hal.webnn.errors import ErrorPrefix, ValidationError
from hal.webnn.graph import MLGraph
from hal.webnn.operand import MLOperand
from hal.webnn.operators.operator_set import OperatorSet


class MLGraphBuilder(OperatorSet):
    """Builds one graph. Not thread-safe. The builder remains usable after a call raises.

    Every operator accepts a `label`, which identifies it in errors and in the graph's plan.
    """

    def __init__(self, context: MLContext) -> None:
        with ErrorPrefix("MLGraphBuilder"):
            if not isinstance(context, MLContext):
                raise ValidationError("context must be an MLContext from create_context()")
            context._state.check_not_lost()
        super().__init__(context._state)
        self._options = context.options

    def build(self, outputs: Mapping[str, MLOperand]) -> MLGraph:
        """Compile the graph that computes the named `outputs`. A builder can build only once.

        Raises `UnsupportedError` if none of the context's backends supports some operator.
        """
        return self._compile_model(*self._finalize_model(outputs))

    async def build_async(self, outputs: Mapping[str, MLOperand]) -> MLGraph:
        """Run `build` without blocking the event loop during compilation."""
        return await asyncio.to_thread(self._compile_model, *self._finalize_model(outputs))

    def _compile_model(self, model: ir.Model, onnx_names: dict[str, str]) -> MLGraph:
        state = self._state
        try:
            compiled = compile(Model.from_ir(model, "WebNN graph"), **dict(self._options))
        except DeviceLostError as error:
            state.mark_lost(str(error))
            raise
        return state.register_resource(MLGraph(state, compiled, onnx_names), state.graphs)
