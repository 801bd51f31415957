"""`hal.load_compiled`: opens a saved model, and uses its artifacts where they are compatible."""

import os
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from hal.artifacts.archive import MACHINE_OPTIONS, ModelArchive, is_model_archive
from hal.artifacts.compile_cache import RUN_TIME_OPTIONS
from hal.compilation.request import CompileRequest
from hal.errors import HalWarning, ModelError, OptionError, UnsupportedError, format_names
from hal.formats.loading import load
from hal.options import Options, validate_settings
from hal.registry.discovery import get_backend, list_plugins
from hal.runtime.compiled_model import CompiledModel
from hal.storage.record_store import RecordStore


def load_compiled(path: str | os.PathLike[str], **options: Any) -> CompiledModel:
    """Open a file that `CompiledModel.save` wrote. `options` replace the saved options.

    If its artifacts do not fit this device, driver or release, it compiles again and warns.
    Raises `ModelError` for a damaged file.
    """
    if not isinstance(path, str | os.PathLike):
        raise ModelError(f"cannot load a {type(path).__name__}: pass the path of a saved file")
    archive = ModelArchive(Path(path), RecordStore(options.get("cache", True)))
    model = archive.load_model()
    saved_options = validate_settings(Options, archive.header.options, "option")
    merged_options = Options.parse(archive.header.options | options)
    ignored = RUN_TIME_OPTIONS | MACHINE_OPTIONS
    is_same = saved_options.model_dump(exclude=ignored) == merged_options.model_dump(
        exclude=ignored
    )
    saved_backends = saved_options.backends or ()
    try:
        request = CompileRequest.create(model, merged_options, archive if is_same else None)
        return CompiledModel(request)
    except OptionError:  # checked only after an error, because looking up a backend opens it
        names = dict.fromkeys([*saved_backends, *saved_options.exclude, *saved_options.hints])
        missing_names = [name for name in names if not _is_installed(name)]
        if not missing_names:
            raise
    merged_options = Options.parse(_remove_backends(saved_options, missing_names) | options)
    if saved_backends and not options.get("backends") and set(saved_backends) <= set(missing_names):
        raise UnsupportedError(
            f"{path} was saved to run only on {format_names(saved_backends)}, which this machine "
            "lacks. Install the plugin, or pass the backends option"
        )
    warnings.warn(
        f"{model.name}: this machine lacks {format_names(missing_names)}, so the model is "
        "compiled again for the remaining backends",
        HalWarning,
        stacklevel=2,
    )
    return CompiledModel(CompileRequest.create(model, merged_options))


def compile_file(path: Path, options: Mapping[str, Any], signature: str | None) -> CompiledModel:
    """Compile the model file at `path`, or open it if it is a saved compiled model."""
    if is_model_archive(path):
        return load_compiled(path, **options)
    parsed = Options.parse(options)
    request = CompileRequest.create(load(path, signature=signature, cache=parsed.cache), parsed)
    return CompiledModel(request)


def _is_installed(name: str) -> bool:
    """Return whether a backend, or an extension plugin that takes hints, has this name."""
    if any(plugin.name == name and plugin.hints_model for plugin in list_plugins()):
        return True
    try:
        get_backend(name)
    except OptionError:
        return False
    return True


def _remove_backends(options: Options, names: Sequence[str]) -> dict[str, Any]:
    """Return `options` as keyword arguments, without the entries for the backends in `names`."""
    return options.model_dump(exclude_unset=True) | {
        "backends": [name for name in options.backends or () if name not in names] or None,
        "exclude": {name: nodes for name, nodes in options.exclude.items() if name not in names},
        "hints": {name: hints for name, hints in options.hints.items() if name not in names},
    }
