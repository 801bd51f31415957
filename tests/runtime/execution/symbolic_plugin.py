"""A backend with symbolic shapes, which checks each inferred size against what it computes."""

import json

import numpy as np
import onnx
import onnx_ir as ir

from hal.ops.kernels import Evaluator
from hal.plugin import Backend, Compiler, Executor, Operand, compile_sizes, hookimpl
from tests.fakes import FakePlugin


class SymbolicPlugin(FakePlugin):
    """`check(op)` returns the reason to decline. `accepts(dimensions)` is the executor's guard."""

    def __init__(self, name="symbolic", check=lambda op: None, accepts=lambda _: True, **options):
        super().__init__(name, dynamic_shapes=False, symbolic_shapes=True, **options)
        self.check, self.accepts = check, accepts
        self.dimension_calls = []

    @hookimpl
    def hal_create_backend(self, device):
        backend = Backend(device)
        backend.check = self._check_op
        return backend

    @hookimpl
    def hal_create_compiler(self):
        return _Compiler(self)

    @hookimpl
    def hal_create_executor(self, artifact):
        return _Executor(self, artifact)

    def _check_op(self, op):
        assert all(operand.sizes is not None for operand in (*op.inputs, *op.outputs) if operand)
        return self.check(op)


class _Compiler(Compiler):
    def __init__(self, plugin):
        self.plugin = plugin

    def compile(self, graph, context):
        self.plugin.graphs.append(graph)
        folded = {
            operand.name: (list(map(str, elements.flat)), elements.shape, operand.dtype.name)
            for operand in map(Operand, graph.ir.graph.inputs)
            if (elements := operand.size_values) is not None
        }
        (context.folder / "folded").write_text(json.dumps(folded))
        (context.folder / "model").write_bytes(ir.to_proto(graph.ir).SerializeToString())


class _Executor(Executor):
    def __init__(self, plugin, artifact):
        self.plugin, self.artifact = plugin, artifact
        self.evaluator = Evaluator(onnx.load_from_string((artifact.folder / "model").read_bytes()))
        self.folded = json.loads((artifact.folder / "folded").read_text())
        self.dimensions = {}

    def accepts_dimensions(self, dimensions):
        return self.plugin.accepts(dimensions)

    def set_dimensions(self, dimensions):
        self.plugin.dimension_calls.append(dimensions)
        self.dimensions = dimensions

    def run(self, inputs):
        if self.plugin.on_run:
            self.plugin.on_run(inputs)
        feed = {desc.name: array for desc, array in zip(self.artifact.inputs, inputs, strict=True)}
        for name, (texts, shape, dtype) in self.folded.items():
            feed[name] = np.array(compile_sizes(texts)(self.dimensions), dtype).reshape(shape)
        outputs = list(map(np.array, self.evaluator.compute(feed)))
        descs = (*self.artifact.inputs, *self.artifact.outputs)
        for desc, array in zip(descs, (*inputs, *outputs), strict=True):
            assert compile_sizes(map(str, desc.shape))(self.dimensions) == list(array.shape), desc
        return outputs

    def bind(self, inputs, outputs):
        return lambda: list(map(np.copyto, outputs, self.run(inputs)))
