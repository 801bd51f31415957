"""A claimed partition in an interpreter: compiled per input shape, and run on LiteRT's buffers."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Callable, Sequence
from functools import cached_property, partial

import numpy as np

from hal.descriptors import Array, TensorDesc
from hal.errors import BackendError
from hal.formats.tflite.records import ModelFile, Shape
from hal.litert import abi
from hal.litert.analysis import SubgraphAnalysis
from hal.litert.planning import compile_partition
from hal.options import Options
from hal.planning.plan import Partition, Plan
from hal.runtime.compiled_model import CompiledModel
from hal.runtime.execution.program_cache import ProgramCache

_ModelKey = tuple[SubgraphAnalysis, tuple[Shape, ...]]
"""The analysis of the subgraph, and the shapes of a partition's inputs."""
_FALLBACK_DYNAMIC_SIZES = (256, 4096)


class DelegatePartition(Partition):
    """Nodes that the delegate runs as one kernel. `backend` lists their backends, with commas."""

    subgraph: int
    node_indices: list[int]
    """The indices of the nodes in their subgraph."""
    plan: Plan


class InterpreterSubgraph:
    """One subgraph of one interpreter: its current tensor shapes and buffers."""

    def __init__(self, context: abi.Context, file: ModelFile, index: int, options: Options) -> None:
        self.context = context
        self.graph = file.subgraphs[index]
        self.options = options
        self.read_by_litert: set[int] = set()
        """The indices of the tensors that unclaimed nodes or the application read."""
        self._create_analysis = partial(SubgraphAnalysis, file, index)
        self._analyses = ProgramCache[tuple[tuple[int, ...], ...], SubgraphAnalysis]()

    def get_current_shape(self, index: int) -> tuple[int, ...]:
        """Return the shape that tensor `index` has in the interpreter."""
        return abi.read_array(self.context.tensors[index].dims)

    def analyze_current_shapes(self) -> SubgraphAnalysis:
        """Return the analysis for the current input shapes."""
        shapes = tuple(map(self.get_current_shape, self.graph.inputs))
        return self._analyses.get_or_create(shapes, self._create_analysis)

    @cached_property
    def initial_analysis(self) -> SubgraphAnalysis:
        """The analysis by which nodes are claimed, before the application can resize inputs.

        Dynamic sizes are 1 at that time. If an operator rejects that, larger sizes are tried.
        """
        current = self.analyze_current_shapes()
        signatures = [self.graph.tensors[index].shape_signature for index in self.graph.inputs]
        for size in () if current.has_valid_shapes else _FALLBACK_DYNAMIC_SIZES:
            shapes = tuple(_fill_dynamic_sizes(signature, size) for signature in signatures)
            analysis = self._analyses.get_or_create(shapes, self._create_analysis)
            if analysis.has_valid_shapes:
                return analysis
        return current

    def view_tensor(self, index: int) -> Array:
        """Return a view of the buffer of tensor `index`, valid until LiteRT reallocates."""
        tensor, info = self.context.tensors[index], self.graph.tensors[index]
        assert info.dtype is not None
        shape = self.get_current_shape(index)
        byte_count = math.prod(shape) * info.dtype.itemsize
        if not byte_count:
            return np.empty(shape, info.dtype)
        if not tensor.data or tensor.bytes < byte_count:
            raise BackendError(f"LiteRT has not allocated {byte_count} bytes for {info.name!r}")
        memory = memoryview((ctypes.c_char * byte_count).from_address(tensor.data))
        return np.frombuffer(memory, info.dtype).reshape(shape)


def _fill_dynamic_sizes(signature: Shape, size: int) -> tuple[int, ...]:
    """Replace each dynamic size with `size`, or with 1 on the batch axis."""
    defaults = (1 if axis == 0 and len(signature) > 1 else size for axis in range(len(signature)))
    return tuple(
        default if n is None else n for n, default in zip(signature, defaults, strict=True)
    )


class DelegateKernel:
    """The kernel that replaces one partition. LiteRT calls `prepare` and `invoke`."""

    def __init__(self, subgraph: InterpreterSubgraph, params: abi.DelegateParams) -> None:
        self._subgraph = subgraph
        self._nodes = abi.read_array(params.nodes)
        inputs, tensors = abi.read_array(params.inputs), subgraph.graph.tensors
        self._node_inputs = [
            index for index in inputs if index >= 0 and tensors[index].data is None
        ]
        self._node_outputs = abi.read_array(params.outputs)
        self._models = ProgramCache[_ModelKey, CompiledModel](CompiledModel.close)
        self._prepare_error: BaseException | None = None
        self._run_bound: Callable[[], None] = lambda: None
        self._bound_addresses: list[int] | None = None
        self._has_dynamic_outputs = False
        self._select_model(subgraph.initial_analysis, is_prepared=False)

    def describe_partition(self) -> DelegatePartition:
        """Return the kernel's nodes, inputs, outputs and plan."""
        analysis, tensors = self._subgraph.initial_analysis, self._subgraph.graph.tensors
        plan = self._compiled.plan if self._compiled else Plan()
        return DelegatePartition(
            backend=",".join(plan.backends),
            nodes=[analysis.node_names[index] for index in self._nodes],
            inputs=[tensors[index].name for index in self._inputs],
            outputs=[tensors[index].name for index in self._outputs],
            subgraph=analysis.subgraph_index,
            node_indices=list(self._nodes),
            plan=plan,
        )

    def prepare(self) -> None:
        """Compile for the current input shapes, and resize the outputs.

        An error is deferred to `invoke`: after one here, LiteRT may silently remove all delegates.
        """
        context, self._prepare_error, self._bound_addresses = self._subgraph.context, None, None
        try:
            self._select_model(self._subgraph.analyze_current_shapes(), is_prepared=True)
            shapes = [d.static_shape for d in self._compiled.outputs] if self._compiled else []
            self._has_dynamic_outputs = None in shapes
            for index, shape in zip(self._outputs, shapes, strict=True):
                if shape is None:
                    abi.make_dynamic(context.tensors[index])
                elif not self._subgraph.graph.tensors[index].is_variable:
                    abi.resize_tensor(context, index, shape)
        except BaseException as error:
            self._prepare_error = error
            for index in self._node_outputs:  # This stops LiteRT from preparing later nodes.
                abi.make_dynamic(context.tensors[index])

    def invoke(self) -> None:
        """Run the partition once."""
        tensors = self._subgraph.context.tensors
        addresses = [tensors[index].data for index in self._bound_tensors]
        if addresses != self._bound_addresses:  # LiteRT has reallocated its arena.
            if self._prepare_error is not None:
                raise self._prepare_error
            self._run_bound = self._bind_buffers()
            self._bound_addresses = addresses
        self._run_bound()

    def _select_model(self, analysis: SubgraphAnalysis, is_prepared: bool) -> None:
        """Select or compile the model. `is_prepared` is whether LiteRT has propagated shapes."""
        subgraph, constants = self._subgraph, analysis.constants
        self._inputs = [index for index in self._node_inputs if index not in constants]
        unread_constants = constants.keys() - subgraph.read_by_litert
        self._outputs = [index for index in self._node_outputs if index not in unread_constants]
        self._outputs += [i for i in self._inputs if subgraph.graph.tensors[i].is_variable]
        self._bound_tensors = [*self._inputs, *self._outputs]
        shapes: list[Shape] = []
        for index in self._inputs:
            inferred, actual = analysis.get_tensor_shape(index), subgraph.get_current_shape(index)
            if inferred is not None and not is_prepared:
                shapes.append(inferred)
            elif inferred is not None and len(inferred) == len(actual):
                pairs = zip(inferred, actual, strict=True)
                shapes.append(tuple(None if size is None else current for size, current in pairs))
            else:
                shapes.append(actual)
        key, models = (analysis, tuple(shapes)), self._models
        self._compiled = models.get_or_create(key, self._compile_model) if self._outputs else None

    def _compile_model(self, key: _ModelKey) -> CompiledModel:
        analysis, shapes = key
        inputs = dict(zip(self._inputs, shapes, strict=True))
        model = analysis.import_partition(self._nodes, inputs, self._outputs)
        return compile_partition(model, self._subgraph.options)

    def _bind_buffers(self) -> Callable[[], None]:
        """Return a function that runs the compiled model on LiteRT's current buffers."""
        subgraph, compiled = self._subgraph, self._compiled
        if compiled is None:
            return lambda: None

        def view_tensors(descs: Sequence[TensorDesc], indices: list[int]) -> dict[str, Array]:
            return {d.name: subgraph.view_tensor(i) for d, i in zip(descs, indices, strict=True)}

        if not self._has_dynamic_outputs:
            inputs = view_tensors(compiled.inputs, self._inputs)
            return compiled.bind(inputs, view_tensors(compiled.outputs, self._outputs))

        def run_and_copy_outputs() -> None:
            results = compiled.run(view_tensors(compiled.inputs, self._inputs))
            for index, result in zip(self._outputs, results.values(), strict=True):
                abi.resize_tensor(subgraph.context, index, result.shape)
                subgraph.view_tensor(index)[...] = result

        return run_and_copy_outputs
