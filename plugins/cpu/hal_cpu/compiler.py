"""Optimizes a graph once with ONNX Runtime, and saves it with memory-mappable weights."""

import re

from hal.plugin import CompileContext, Compiler, Graph, Op, iter_nodes, run_passes
from hal_cpu.model_repair import repair_model_file
from hal_cpu.ort.node_names import write_node_names
from hal_cpu.ort.optimizers import get_disabled_optimizers
from hal_cpu.ort.serialization import serialize_for_session
from hal_cpu.ort.session import (
    DISABLED_OPTIMIZERS_KEY,
    MODEL_FILE,
    create_session_options,
    open_session,
    ort,
)
from hal_cpu.passes.pipeline import PASSES
from hal_cpu.passes.qdq_barriers import isolate_unfusible_groups

_WEIGHTS_FILE = "weights.bin"
_ALLOCATION_FAILURE = re.compile("bad.alloc|Failed to allocate")
_INT8_ACCURACY_LEVEL = 4


class OrtCompiler(Compiler):
    def compile(self, graph: Graph, context: CompileContext) -> None:
        write_node_names(graph, context.folder)
        _note_int8_activations(graph, context)
        run_passes(graph.ir, PASSES)
        if not context.hints.optimize:
            _write_model(graph, context, disabled_optimizers=None)
            return
        isolate_unfusible_groups(graph.ir)
        try:
            _write_model(graph, context, get_disabled_optimizers(graph))
        except Exception as error:
            if isinstance(error, MemoryError) or _ALLOCATION_FAILURE.search(str(error)):
                raise  # it may be transient, and the unoptimized model would be cached
            _write_model(graph, context, disabled_optimizers=None)
            context.notes.append(
                f"compiled without ONNX Runtime's optimizers, which failed: {error}"
            )


def _write_model(graph: Graph, context: CompileContext, disabled_optimizers: str | None) -> None:
    """Save the model through a session that never runs. None disables every optimizer."""
    for file_name in (MODEL_FILE, _WEIGHTS_FILE):  # left by a failed attempt
        (context.folder / file_name).unlink(missing_ok=True)
    session_options = create_session_options(context.options)
    session_options.optimized_model_filepath = str(context.folder / MODEL_FILE)
    session_options.add_session_config_entry(
        "session.optimized_model_external_initializers_file_name", _WEIGHTS_FILE
    )
    session_options.add_session_config_entry(
        "session.use_external_initializer_file_buffers_directly", "1"
    )
    # Packed weights are not saved: some cannot be loaded, and packing in parallel is as fast.
    session_options.add_session_config_entry("session.disable_prepacking", "1")
    if disabled_optimizers is None:
        session_options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    else:
        session_options.add_session_config_entry(DISABLED_OPTIMIZERS_KEY, disabled_optimizers)
    model, _weights = serialize_for_session(graph, session_options)
    open_session(model, session_options, ["CPUExecutionProvider"])
    repair_model_file(context.folder / MODEL_FILE)


def _note_int8_activations(graph: Graph, context: CompileContext) -> None:
    names = [
        Op(node, {}).user_names[0]
        for node in iter_nodes(graph.ir.graph)
        if node.op_type == "MatMulNBits"
        and node.attributes.get_int("accuracy_level") == _INT8_ACCURACY_LEVEL
    ]
    if names:
        subject = names[0] + (f" and {len(names) - 1} more" if len(names) > 1 else "")
        context.notes.append(
            f"MatMulNBits with accuracy_level=4 rounds its activations to int8, in {subject}"
        )
