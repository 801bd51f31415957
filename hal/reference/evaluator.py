"""The support check, compiler and executor of the reference backend. It imports onnx."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx.external_data_helper import ExternalDataInfo

from hal.descriptors import Array, TensorDesc
from hal.graph.serialization import save_onnx, tensor_from_bytes
from hal.graph.traversal import iter_nodes
from hal.graph.view import Graph, Op
from hal.ops.kernels import Evaluator, is_implemented
from hal.plugin import Artifact, CompileContext, Compiler, Executor

_MODEL_FILE = "model.onnx"


def get_unsupported_reason(op: Op) -> str | None:
    """Return the reason for declining `op`, or None if the evaluator supports it."""
    for node in iter_nodes(op.nodes):
        opset = op.opsets[node.domain]
        if not is_implemented(node.domain, node.op_type, opset):
            domain = f"{node.domain}." if node.domain else ""
            return f"no implementation of {domain}{node.op_type} (opset {opset})"
        if node.op_type == "TreeEnsemble" and node.attributes.get_int("post_transform"):
            return "onnx's evaluator ignores the post_transform of TreeEnsemble"
        if node.op_type == "SVMClassifier" and len(node.attributes.get_floats("prob_a", ())) > 1:
            return "onnx's evaluator miscomputes SVMClassifier probabilities past two classes"
    return None


class ReferenceCompiler(Compiler):
    def compile(self, graph: Graph, context: CompileContext) -> None:
        save_onnx(graph.ir, context.folder / _MODEL_FILE, external_data=True)


class ReferenceExecutor(Executor):
    trusted = True

    def __init__(self, artifact: Artifact) -> None:
        self._inputs = [desc.name for desc in artifact.inputs]
        self._outputs = artifact.outputs
        model = onnx.load(artifact.folder / _MODEL_FILE, load_external_data=False)
        self._weights = _map_external_weights(model.graph, artifact.folder / f"{_MODEL_FILE}.data")
        self._evaluator = Evaluator(model)

    def run(self, inputs: Sequence[Any]) -> Sequence[Any]:
        feed = self._weights | dict(zip(self._inputs, inputs, strict=True))
        results = self._evaluator.compute(feed)
        return [
            _copy_output(value, desc) for value, desc in zip(results, self._outputs, strict=True)
        ]

    def close(self) -> None:
        self._weights = {}  # This unmaps the file. Windows cannot delete a mapped file.


def _map_external_weights(graph: onnx.GraphProto, path: Path) -> dict[str, Array]:
    """Remove the external initializers from `graph`, and return them as memory-mapped arrays."""
    external = [tensor for tensor in graph.initializer if tensor.external_data]
    if not external:
        return {}
    data, weights = np.asarray(np.memmap(path, mode="r")), {}
    for tensor in external:
        info = ExternalDataInfo(tensor)
        content = data[info.offset :][: info.length]
        dtype = ir.DataType(tensor.data_type)
        weights[tensor.name] = tensor_from_bytes(content, dtype, tuple(tensor.dims)).numpy()
    inline = [tensor for tensor in graph.initializer if not tensor.external_data]
    graph.ClearField("initializer")
    graph.initializer.extend(inline)
    return weights


def _copy_output(value: Any, desc: TensorDesc) -> Any:
    """Return a copy in the declared type, since the evaluator may return views of its inputs."""
    if value is None or isinstance(value, dict):
        return value
    if isinstance(value, list):
        return [_copy_output(item, desc) for item in value]
    return np.array(value, desc.dtype, order="C")
