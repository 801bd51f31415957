"""Builds an ONNX model from a TFLite subgraph, or from a subset of its operators."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager

import numpy as np
import onnx_ir as ir

from hal.errors import DeclineError, ModelError, OptionError, format_choices
from hal.formats.tflite import ops  # noqa: F401 (registers the converters)
from hal.formats.tflite.emitter import Emitter, EmitterState, get_shape
from hal.formats.tflite.records import ModelFile, Shape, TensorInfo
from hal.formats.tflite.scope import ImportSession, Scope
from hal.formats.tflite.tensors import Tensor, create_quant_params
from hal.formats.tflite.translator import MALFORMED_OPERATOR_ERRORS, convert_operators
from hal.formats.tflite.variables import ModelVariables
from hal.graph import metadata_keys

_IR_VERSION = 10


def import_model(file: ModelFile, signature_key: str | None) -> ir.Model:
    """Convert the signature `signature_key`, or for None the first subgraph, to ONNX.

    Inputs and outputs get the signature's names, or else the names of their tensors.
    """
    if signature_key is not None and signature_key not in file.signatures:
        suggestion = format_choices(signature_key, file.signatures)
        raise OptionError(f"{file.name} has no signature {signature_key!r}; {suggestion}")
    signature = None if signature_key is None else file.signatures[signature_key]
    with wrap_import_errors(file):
        importer = Importer(file, signature.subgraph_index if signature else 0)
        graph = importer.scope.subgraph
        inputs, outputs = (
            [(graph.tensors[i].name or f"{prefix}_{n}", i) for n, i in enumerate(indices)]
            for prefix, indices in (("input", graph.inputs), ("output", graph.outputs))
        )
        if signature:
            inputs, outputs = list(signature.inputs.items()), list(signature.outputs.items())
        for name, index in inputs:
            importer.add_input(name, index, graph.tensors[index].shape_signature)
        output_indices = {importer.state.reserve_name(name): index for name, index in outputs}
        importer.convert_operators(range(len(graph.operators)))
        model = importer.build_model(output_indices)
    model.metadata_props.update(
        {k: v for k, v in file.metadata.items() if k != metadata_keys.STATE}
    )
    if file.signatures:
        model.metadata_props["signatures"] = ", ".join(file.signatures)
    return model


@contextmanager
def wrap_import_errors(file: ModelFile) -> Iterator[None]:
    """Re-raise the exceptions of an unsupported or malformed graph as `ModelError`."""
    try:
        with np.errstate(all="ignore"):
            yield
    except DeclineError as error:
        raise ModelError(f"{file.name} cannot be imported: {error}") from error
    except MALFORMED_OPERATOR_ERRORS as error:
        raise ModelError(f"{file.name} is corrupt or not a valid model: {error}") from error


class Importer:
    """Imports one subgraph: call `add_input`, then `convert_operators`, then `build_model`."""

    def __init__(
        self,
        file: ModelFile,
        subgraph_index: int,
        *,
        is_delegated: bool = False,
        is_resized: bool = False,
    ) -> None:
        self.state = EmitterState(file.size, sum(len(graph.operators) for graph in file.subgraphs))
        self.session = ImportSession(file, self.state, is_delegated, is_resized)
        self._emit = Emitter(self.state)
        self._variables = ModelVariables(self._emit, is_delegated)
        self.scope = Scope(self.session, subgraph_index, self._emit, self._variables)
        self._inputs: list[Tensor] = []

    def add_input(self, name: str, index: int, shape: Shape) -> None:
        """Make tensor `index` a graph input. For a variable tensor, the caller owns the state."""
        info = self.scope.subgraph.tensors[index]
        self.state.node_budget.consume(1)
        if info.dtype is None:
            self.scope.tensors[index] = Tensor(info)
            return
        tensor = Tensor.from_value(info, self._emit.add_input(name, info.dtype, shape))
        self._inputs.append(tensor)
        if info.is_variable:
            self._variables.assign_variable(info, tensor)
        else:
            self.scope.tensors[index] = tensor

    def convert_operators(self, indices: Iterable[int]) -> None:
        """Convert the operators at `indices`, in that order."""
        convert_operators(self.scope, indices)

    def build_model(self, outputs: Mapping[str, int]) -> ir.Model:
        """Return the model. `outputs` maps names from `state.reserve_name` to tensor indices."""
        emit = self._emit
        for name, index in outputs.items():
            tensor = self.scope.get_tensor(index)
            # Attribute a final Transpose or Identity to the operator that computed the tensor.
            self.state.origin = self.scope.producer_names.get(index, name)
            value = emit.add_output(tensor.get_value(emit))
            value.name = name
            self._annotate_value(value, tensor.info, is_image=tensor.is_nchw)
        state_names = self._variables.add_state_outputs()
        for effect in self.session.side_effects:
            if effect.graph is emit.graph:
                state_input = emit.add_input("state/effect", np.dtype(bool), ())
                state_names[emit.add_output(effect).name or ""] = state_input.name or ""
        for tensor in self._inputs:
            self._annotate_value(tensor.native_value, tensor.info, _is_nhwc_image(tensor))
        model = ir.Model(emit.graph, ir_version=_IR_VERSION, producer_name="nnhal")
        if state_names:
            model.metadata_props[metadata_keys.STATE] = json.dumps(state_names)
        return model

    def _annotate_value(self, value: ir.Value, info: TensorInfo, is_image: bool) -> None:
        """Store the quantization and layout of a graph input or output in its metadata."""
        if quant := create_quant_params(info):
            text = value.metadata_props[metadata_keys.QUANT] = quant.model_dump_json()
            self.state.memory_budget.consume(8 * len(text))  # Includes the parsed Python objects.
        if is_image and len(get_shape(value) or ()) == 4:
            value.metadata_props[metadata_keys.LAYOUT] = "NHWC"


def _is_nhwc_image(tensor: Tensor) -> bool:
    """Whether an input is NHWC. Rank 4 usually is, but models from PyTorch take NCHW inputs."""
    shape = tensor.shape
    return True in tensor.values or (len(shape) == 4 and shape[3] in (1, 3, 4) and shape[1] != 3)
