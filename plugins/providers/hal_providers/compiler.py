"""Stores a partition as ONNX, because most providers cannot save their compiled form."""

import json

import onnx_ir as ir
import xxhash

from hal.plugin import CompileContext, Compiler, Graph, iter_nodes
from hal_cpu.ort.optimizers import get_disabled_optimizers
from hal_cpu.ort.session import ort
from hal_cpu.ort.value_conversion import is_numpy_tensor
from hal_providers.catalog import Provider
from hal_providers.empty_tensors import GuardEmptyTensorsPass
from hal_providers.executor import DISABLED_OPTIMIZERS_FILE, INPUT_LIMITS_FILE, SMALL_NODES_FILE
from hal_providers.integers import has_dynamic_size_arithmetic
from hal_providers.limits import InputLimits
from hal_providers.serialization import is_precompiled, serialize_graph
from hal_providers.support import has_small_outputs

_WEIGHTS_FILE = "weights.bin"
_ALIGNMENT = 64


class ProviderCompiler(Compiler):
    def __init__(self, provider: Provider) -> None:
        self._provider = provider

    def compile(self, graph: Graph, context: CompileContext) -> None:
        if any(op.type in ("Shape", "Size") for op in graph.ops):
            context.notes.append("arithmetic on sizes may run on the host; `shapes` removes it")
        if any(map(is_precompiled, graph.ir.graph)):
            context.notes.append("EPContext nodes keep the precision that they were compiled with")
        limits = InputLimits()
        guard_outputs: list[ir.Value] = []
        if not self._provider.has_exact_integers and has_dynamic_size_arithmetic(graph.ir.graph):
            descs = (operand.desc for operand in graph.inputs)
            limits.bounded = [
                i for i, d in enumerate(descs) if is_numpy_tensor(d) and d.static_shape is None
            ]
        if self._provider.crashes_on_empty:
            guard_pass = GuardEmptyTensorsPass()
            guard_pass(graph.ir)
            limits.nonempty, guard_outputs = guard_pass.input_indices, guard_pass.guard_outputs
            graph = Graph(graph.ir)  # `ops` is cached
        (context.folder / INPUT_LIMITS_FILE).write_text(limits.model_dump_json(), encoding="ascii")
        proto, buffers = serialize_graph(graph, ort.SessionOptions(), guard_outputs)
        entries = [entry for entry in proto.graph.initializer if entry.external_data]
        content_hash = xxhash.xxh3_128(proto.SerializeToString())
        with (context.folder / _WEIGHTS_FILE).open("wb") as file:
            for entry, buffer in zip(entries, buffers, strict=True):
                content_hash.update(buffer)
                file.write(bytes(-file.tell() % _ALIGNMENT))
                entry.external_data[0].value = _WEIGHTS_FILE
                entry.external_data.add(key="offset", value=str(file.tell()))
                entry.external_data.add(key="length", value=str(file.write(buffer)))
        # TensorRT's engine cache is keyed by the file name and value names, not by the weights.
        (context.folder / f"{content_hash.hexdigest()}.onnx").write_bytes(proto.SerializeToString())
        small_nodes = {node.name: has_small_outputs(node) for node in iter_nodes(graph.ir.graph)}
        (context.folder / SMALL_NODES_FILE).write_text(json.dumps(small_nodes), encoding="utf-8")
        (context.folder / DISABLED_OPTIMIZERS_FILE).write_text(
            get_disabled_optimizers(graph), encoding="ascii"
        )
