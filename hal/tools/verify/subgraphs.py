"""Extracts ranges of a placed graph's operators as models, and compiles them for either side."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from hal.compilation.planning import plan_model
from hal.graph.extraction import extract_nodes
from hal.graph.model import Model
from hal.graph.traversal import get_name
from hal.graph.view import Op, get_user_name
from hal.options import Options
from hal.planning.plan import Plan
from hal.runtime.compiled_model import CompiledModel
from hal.tools.verify.execution import Values, compile_uncached, run_exact_model


@dataclass(frozen=True)
class Subgraph:
    """Some operators as a standalone `model`, with the `inputs` to run it on."""

    ops: Sequence[Op]
    model: Model
    inputs: Values


class SubgraphCompiler:
    """Compiles subgraphs on the backends that `plan` assigned to them, or on the trusted ones."""

    def __init__(
        self, model: Model, options: Options, plan: Plan, trusted_backends: Sequence[str]
    ) -> None:
        shapes = {name: shape for name, shape in plan.shapes.items() if shape is not None}
        placement = plan_model(model, options, shapes, backend_names=plan.backends)
        if placement.unsupported_ops:
            raise placement.create_unsupported_error()
        self.backends = [backend.name for backend in placement.candidates.backends]
        """The plan's backends, in order of priority."""
        self.graph = placement.graph
        self.backend_by_op = {op: c.backend.name for c in placement.partitions for op in c.ops}
        self.ops = [op for op in self.graph.ops if op in self.backend_by_op]
        """The placed operators in execution order. Every `start` and `end` indexes this list."""
        self._last_use = {get_name(v): i for i, op in enumerate(self.ops) for v in op.reads}
        self._last_use |= {output.name: len(self.ops) for output in self.graph.outputs}
        self._trusted_options = {"backends": trusted_backends}
        self._tested_options = options.model_dump(
            include={"allow_fp16", "hints", "isolate", "power", "threads"}
        )

    def extract_range(
        self, start: int, end: int, values: Values, ops: Sequence[Op] = ()
    ) -> Subgraph:
        """Extract the operators from `start` to `end`, or only `ops` among them.

        The inputs come from `values`. The outputs are the values that are live at `end`.
        """
        ops, source = ops or self.ops[start:end], self.graph.ir
        result_names = [get_name(value) for op in ops for value in op.writes]
        output_names = [name for name in result_names if self._is_live(name, end)] or result_names
        nodes = [node for op in ops for node in op.nodes]
        ir_model = extract_nodes(nodes, output_names, source.opset_imports, source.ir_version)
        inputs = {get_name(value): values[get_name(value)] for value in ir_model.graph.inputs}
        for value in ir_model.graph.inputs:
            if isinstance(array := inputs[get_name(value)], np.ndarray):
                value.type = value.type or ir.TensorType(ir.DataType.from_numpy(array.dtype))
                value.shape = ir.Shape(array.shape)
        return Subgraph(
            ops, Model.from_ir(ir_model, f"the node {get_user_name(ops[-1].node)}"), inputs
        )

    def select_live_values(self, values: Values, start: int) -> Values:
        """Return the `values` that are graph outputs, or are read from index `start` on."""
        return {name: value for name, value in values.items() if self._is_live(name, start)}

    def get_tested_options(self, subgraph: Subgraph) -> dict[str, Any]:
        """Return the `compile` options that pin each operator to its backend in the plan."""
        backends = list(dict.fromkeys(self.backend_by_op[op] for op in subgraph.ops))
        node_names = {node.name for node in subgraph.model.load_graph().graph}
        ops = [op for op in subgraph.ops if op.name in node_names]
        exclude = {b: [op.name for op in ops if self.backend_by_op[op] != b] for b in backends}
        return {**self._tested_options, "backends": backends, "exclude": exclude}

    def compile_tested(self, subgraph: Subgraph) -> CompiledModel:
        """Compile `subgraph` for the backends under test."""
        return compile_uncached(subgraph.model, self.get_tested_options(subgraph))

    def compile_trusted(self, model: Model) -> CompiledModel:
        """Compile `model` for the trusted backends."""
        return compile_uncached(model, self._trusted_options)

    def run_trusted(self, subgraph: Subgraph) -> Values:
        """Return the trusted backends' outputs for `subgraph`."""
        with self.compile_trusted(subgraph.model) as compiled:
            return compiled.run(subgraph.inputs)

    def run_exact(self, subgraph: Subgraph) -> Values:
        """Return the trusted backends' float32 outputs, as `run_exact_model` does."""
        return run_exact_model(subgraph.model, subgraph.inputs, self._trusted_options)

    def _is_live(self, name: str, index: int) -> bool:
        return self._last_use.get(name, -1) >= index
