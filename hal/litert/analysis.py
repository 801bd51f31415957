"""Imports a subgraph, or a subset of its operators, for specific input shapes."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from hal.formats.tflite.emitter import create_constant, get_shape
from hal.formats.tflite.importer import Importer, wrap_import_errors
from hal.formats.tflite.records import ModelFile, Shape, format_operator_name
from hal.formats.tflite.scope import ImportSession
from hal.formats.tflite.tensors import Tensor
from hal.graph.model import Model


class SubgraphAnalysis:
    """The tensor shapes and constants of one subgraph, inferred for one set of input shapes."""

    def __init__(
        self, file: ModelFile, index: int, input_shapes: Sequence[tuple[int, ...]]
    ) -> None:
        self.file, self.subgraph_index = file, index
        self.graph = graph = file.subgraphs[index]
        self.node_names = [
            format_operator_name(index, *item) for item in enumerate(graph.operators)
        ]
        self._inputs: dict[int, Shape] = dict(zip(graph.inputs, input_shapes, strict=True))
        self._is_resized = any(shape != graph.tensors[i].shape for i, shape in self._inputs.items())
        self._inputs |= {i: info.shape for i, info in enumerate(graph.tensors) if info.is_variable}
        importer = self._convert_all_nodes()
        tensors = importer.scope.tensors
        self.has_valid_shapes = not importer.session.has_malformed_operator
        """Whether every operator accepts the shapes of its inputs."""
        self.constants = {i: tensor for i, tensor in tensors.items() if tensor.constant is not None}
        """The tensors that operators compute from constants and shapes only, by index."""
        self._shapes = {
            i: tensor.shape
            if tensor.values and get_shape(tensor.native_value) is not None
            else None
            for i, tensor in tensors.items()
        }

    def get_tensor_shape(self, index: int) -> Shape | None:
        """Return the inferred shape of tensor `index`, or None if its rank is dynamic."""
        return self._shapes.get(index, self.graph.tensors[index].shape)

    def import_subgraph(self) -> tuple[Model, ImportSession]:
        """Return a model of all operators, and the session with their decline reasons."""
        graph, importer = self.graph, self._convert_all_nodes()
        consumed = {index for operator in graph.operators for index in operator.inputs}
        produced = [
            index for operator in graph.operators for index in operator.outputs if index >= 0
        ]
        outputs = [index for index in produced if index not in consumed or index in graph.outputs]
        outputs += [index for index, info in enumerate(graph.tensors) if info.is_variable]
        outputs = [index for index in outputs if importer.scope.get_tensor(index).values]
        return self._build_model(importer, outputs), importer.session

    def import_partition(
        self, nodes: Sequence[int], inputs: Mapping[int, Shape], outputs: Sequence[int]
    ) -> Model:
        """Return a model of `nodes`. `inputs` and `outputs` are tensor indices, in model order."""
        return self._build_model(
            self._convert_nodes(sorted(nodes), inputs, self.constants), outputs
        )

    def _convert_nodes(
        self, nodes: Iterable[int], inputs: Mapping[int, Shape], constants: Mapping[int, Tensor]
    ) -> Importer:
        with wrap_import_errors(self.file):
            importer = Importer(
                self.file, self.subgraph_index, is_delegated=True, is_resized=self._is_resized
            )
            for index, shape in inputs.items():
                importer.add_input(self.graph.tensors[index].name or "input", index, shape)
            for index, tensor in constants.items():
                if (array := tensor.constant) is not None:
                    value = create_constant(array)
                    importer.scope.tensors[index] = Tensor.from_value(tensor.info, value)
            importer.convert_operators(nodes)
        return importer

    def _convert_all_nodes(self) -> Importer:
        return self._convert_nodes(range(len(self.graph.operators)), self._inputs, {})

    def _build_model(self, importer: Importer, outputs: Sequence[int]) -> Model:
        with wrap_import_errors(self.file):
            tensors, reserve_name = self.graph.tensors, importer.state.reserve_name
            graph = importer.build_model(
                {reserve_name(tensors[i].name or "output"): i for i in outputs}
            )
        return Model.from_ir(graph, self.file.name)
