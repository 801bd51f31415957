"""Loads the program for a request: from the cache, from a saved file, or by compiling."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from functools import partial

from hal.artifacts.compile_cache import find_build, requires_static_shapes
from hal.artifacts.device_snapshot import DeviceSnapshot
from hal.artifacts.manifest import Build, CompileError, Incompatibility
from hal.compilation.request import BenchmarkRequired, CompileRequest
from hal.planning.plan import StaticShapesRequired
from hal.runtime.execution.program import Program

LoadResult = Program | StaticShapesRequired | BenchmarkRequired

_RECOMPILE_WARNING = "the saved artifacts do not fit ({}), so the model is compiled again"


def load_program(
    request: CompileRequest, warn: Callable[[str], None] = lambda message: None
) -> LoadResult:
    """Return the program for `request`, and call `warn` with each warning about its build."""
    result = _load_or_compile(request, warn)
    if isinstance(result, Program):
        is_cached = result.build.directory.is_persistent
        if result.build.manifest.warning:
            warn(result.build.manifest.warning)
    else:
        is_cached = isinstance(result, StaticShapesRequired)
    if is_cached and request.model.source:
        request.model.source.cache_interface(request.model.interface)
    return result


def try_load_build(request: CompileRequest, build: Build) -> Program | None:
    """Return the program of an earlier `build`, or None if that no longer loads."""
    with suppress(CompileError, OSError):
        return Program(request, build)
    return None


def _load_or_compile(request: CompileRequest, warn: Callable[[str], None]) -> LoadResult:
    saved_build = None
    if request.archive and not request.excluded_backends:
        saved_build = request.archive.find_build(request.shapes)
    if isinstance(saved_build, Incompatibility):
        warn(_RECOMPILE_WARNING.format(saved_build.reason))
        saved_build = None

    key = request.compute_cache_key()
    if (build := find_build(request.store, key)) and (program := try_load_build(request, build)):
        return program
    if requires_static_shapes(request.store, key):
        return StaticShapesRequired()

    # The cache has missed. Only what follows imports the code that writes builds, or onnx.
    load = partial(Program, request)
    if saved_build:
        from hal.compilation.build_writer import write_build

        manifest, extract = saved_build.manifest, saved_build.extract_artifacts
        snapshot = DeviceSnapshot(offline_backends=manifest.offline + manifest.failed)
        try:
            return write_build(request, extract, load, cache_key=key, snapshot=snapshot)
        except (CompileError, OSError, ValueError, LookupError) as error:
            warn(_RECOMPILE_WARNING.format(error))

    from hal.compilation.compiler import compile_request

    return compile_request(request, load)
