"""Compares inferred sizes and folded values with those of a real run."""

import numpy as np
import onnx
import onnx_ir as ir

import hal
from hal.graph.passes.constant_folding import fold_constants
from hal.graph.size_annotations import get_size_values, get_sizes
from hal.graph.symbolic.inference import infer_symbolic_shapes
from hal.ops.kernels import Evaluator
from hal.ops.sizes import substitute_symbols


def run_with_numpy(proto, feed):
    return Evaluator(proto).compute(feed)


class InferredModel:
    """A model after symbolic inference, and its original with every value as an output."""

    def __init__(self, source, run=run_with_numpy):
        self.model = hal.load(source, cache=False).load_graph().clone()
        fold_constants(self.model)
        graph = self.model.graph
        self._names = [value.name for node in graph for value in node.outputs if value.name]
        self._original = ir.to_proto(self.model)
        del self._original.graph.output[:], self._original.graph.value_info[:]
        self._original.graph.output.extend(onnx.ValueInfoProto(name=name) for name in self._names)
        self._run = run
        self.shapes = infer_symbolic_shapes(self.model)
        computed_values = [value for node in graph for value in node.outputs if value.name]
        self.values = {value.name: value for value in (*graph.inputs, *computed_values)}
        self.unresolved_types = [
            node.op_type for node in graph if node in self.shapes.unresolved_nodes
        ]

    def satisfies_guards(self, arrays):
        dimensions = self._bind_symbols(arrays)
        conditions = self.shapes.guards.conditions
        return all(substitute_symbols(size, dimensions) >= 0 for size in conditions)

    def check_run(self, feed):
        """Return whether `feed` satisfies the guards. If so, assert that all results are right."""
        results = self._run(self._original, feed)
        arrays = feed | dict(zip(self._names, results, strict=True))
        if not self.satisfies_guards(arrays):
            return False
        dimensions = self._bind_symbols(arrays)
        for name, value in self.values.items():
            if (sizes := get_sizes(value)) is not None:
                shape = tuple(substitute_symbols(size, dimensions) for size in sizes)
                assert shape == np.shape(arrays[name]), (name, sizes)
            if (elements := get_size_values(value)) is not None:
                actual = [substitute_symbols(size, dimensions) for size in elements.flat]
                assert actual == np.ravel(arrays[name]).tolist(), (name, elements)
        for name, value in self.model.graph.initializers.items():
            if name in arrays:
                np.testing.assert_allclose(value.const_value.numpy(), arrays[name], 1e-5, 0, name)
        return True

    def _bind_symbols(self, arrays):
        return {
            symbol: arrays[name].shape[axis] for symbol, name, axis in self.shapes.symbol_sources
        }
