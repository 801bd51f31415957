"""Validates an app's hints against the `hints_model` of each backend or extension plugin."""

from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel

from hal.errors import OptionError
from hal.options import Options, validate_settings
from hal.plugin.backend import Backend
from hal.registry.discovery import get_backend, list_plugins
from hal.registry.loading import Plugin


def parse_hints(owner: Backend | Plugin, hints: Mapping[str, Any]) -> Any:
    """Parse `owner`'s hints with its model, if it has one. Hints for "gpu" apply to "gpu:1"."""
    raw_hints = hints.get(owner.name, hints.get(owner.name.partition(":")[0], {}))
    if owner.hints_model is None:
        return None
    return validate_settings(owner.hints_model, raw_hints, f"{owner.name} hint")


def validate_hints(hints: Mapping[str, Any]) -> dict[str, BaseModel]:
    """Parse all hints with their owners' models. Raises `OptionError` for an unknown hint."""
    if not isinstance(hints, Mapping):
        raise OptionError(f"hints must be a dict by backend name, not {hints!r}")
    validated_hints = {}
    for name, raw_hints in hints.items():
        extension = (p for p in list_plugins() if p.name == name and p.hints_model)
        owner: Backend | Plugin = next(extension, None) or get_backend(name)
        if not isinstance(raw_hints, Mapping | BaseModel):
            raise OptionError(f"the hints for {name!r} must be a dict, not {raw_hints!r}")
        if owner.hints_model is not None:
            validated_hints[name] = parse_hints(owner, hints)
        elif raw_hints:
            raise OptionError(f"{name!r} takes no hints, but got {raw_hints!r}")
    return validated_hints


def normalize_hints(options: Options) -> Options:
    """Return `options` with validated hints, in which a file is replaced by its content."""
    if not options.hints:
        return options
    validated_hints = validate_hints(options.hints).items()
    hints = {
        name: model.model_dump(mode="json", exclude_unset=True) for name, model in validated_hints
    }
    return options.model_copy(update={"hints": hints})


def remove_unsaved_hints(options: Options) -> Options:
    """Return `options` without each backend's `unsaved_hints`, for a saved model."""
    open_backends = (
        backend for plugin in list_plugins() if plugin.is_open for backend in plugin.get_backends()
    )
    unsaved = {backend.name: backend.unsaved_hints for backend in open_backends}
    hints = {
        name: {key: value for key, value in raw_hints.items() if key not in unsaved.get(name, ())}
        for name, raw_hints in options.hints.items()
    }
    return options.model_copy(update={"hints": hints})
