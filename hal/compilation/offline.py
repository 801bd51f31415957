"""Compiles a model to a saved file without loading it, so that its devices may be offline."""

import warnings
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from hal.artifacts.archive import save_archive
from hal.artifacts.manifest import Build
from hal.compilation.compiler import compile_request
from hal.compilation.planning import find_selection_result, resolve_candidates
from hal.compilation.request import CompileRequest
from hal.errors import HalWarning, OptionError, format_names
from hal.graph.model import Model
from hal.options import Options
from hal.planning.plan import Plan
from hal.storage.record_store import RecordStore


def compile_to_file(model: Model, options: Options, path: Path) -> Plan:
    """Compile `model`, write it to `path` for `load_compiled`, and return its plan."""
    request = replace(CompileRequest.create(model, options).normalize_hints(), allow_offline=True)
    candidates = resolve_candidates(request)
    if selection := find_selection_result(request, candidates):
        request = replace(request, backend_order=selection.general_order)
    elif candidates.requires_benchmark:  # without a benchmark, only the CPU is known to be accurate
        request = replace(request, backend_order=candidates.get_baseline_order())
    # The cache holds only builds that have been loaded.
    build = compile_request(replace(request, store=RecordStore(False)), load=lambda build: build)
    if not isinstance(build, Build):
        names = format_names(f"{d.name} ({d})" for d in request.inputs if d.static_shape is None)
        raise OptionError(f"a backend needs static shapes: set the shape of {names}")
    with closing(build.directory):
        if selection:
            build = build.update_manifest(plan=selection.add_measurements(build.manifest.plan))
        save_archive(request.model, request.options, [build], path)
    if build.manifest.warning:
        warnings.warn(f"{model.name}: {build.manifest.warning}", HalWarning, stacklevel=2)
    return build.manifest.plan
