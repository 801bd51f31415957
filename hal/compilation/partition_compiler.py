"""Calls each backend's compiler on its partitions, and describes the result in a manifest."""

from pathlib import Path

from hal.artifacts.manifest import (
    CompiledPartition,
    CompileError,
    Manifest,
    compute_device_digest,
    write_constants,
)
from hal.errors import BackendError, OptionError
from hal.graph.view import Graph
from hal.options import Options
from hal.planning.placement import Placement
from hal.plugin.backend import Backend
from hal.plugin.compiler import CompileContext, TuningStore
from hal.registry.discovery import find_extensions
from hal.registry.hints import parse_hints
from hal.storage.record_store import RecordStore


def compile_partitions(
    placement: Placement, options: Options, warning: str | None, directory: Path
) -> Manifest:
    """Compile each partition into a subdirectory of `directory`. Raises `CompileError`."""
    compiled_partitions = []
    notes: list[str] = []
    for index, partition in enumerate(placement.partitions):
        backend, graph = partition.backend, placement.extract_graph(partition)
        plugin, device_digest = backend.plugin, compute_device_digest(backend)
        compiled_partitions.append(
            CompiledPartition(
                backend=backend.name,
                plugin=plugin.name,
                plugin_version=plugin.version,
                device=device_digest,
                inputs=tuple(operand.desc for operand in graph.inputs),
                outputs=tuple(operand.desc for operand in graph.outputs),
            )
        )
        tuning = TuningStore(RecordStore(options.cache), f"{plugin.fingerprint} {device_digest}")
        hints = parse_hints(backend, options.hints)
        context = CompileContext(directory / str(index), options, hints, tuning)
        context.folder.mkdir()
        try:
            _run_compiler(backend, graph, context)
        except OptionError:
            raise
        except Exception as error:
            nodes = placement.plan.partitions[index].nodes
            raise CompileError.from_exception(backend, nodes, "compile", error) from error
        notes += (f"{backend.name}: {note}" for note in context.notes)
    outputs = placement.graph.outputs
    constants = [(o.name, array) for o in outputs if (array := o.constant) is not None]
    candidates = placement.candidates
    offline = candidates.offline
    if not candidates.automatic:  # a backend that was never queried had no effect on the plan
        offline &= {entry.backend for entry in placement.plan.declined}
    return Manifest(
        plan=placement.plan.with_notes(notes),
        parts=tuple(compiled_partitions),
        constants=write_constants(constants, directory),
        symbols=placement.symbol_table,
        warning=warning,
        offline=candidates.get_ids(offline),
        failed=candidates.get_ids(candidates.failures),
    )


def _run_compiler(backend: Backend, graph: Graph, context: CompileContext) -> None:
    for extension in find_extensions("hal_configure_compilation"):
        hints = parse_hints(extension, context.options.hints)
        extension.hooks.hal_configure_compilation(
            backend=backend, graph=graph, context=context, hints=hints
        )
    compiler = backend.plugin.hooks.hal_create_compiler(backend=backend)
    if compiler is None:
        raise BackendError("its plugin's hal_create_compiler returned no compiler")
    compiler.compile(graph, context)
