"""The schema of `hints={"npu_sim": {...}}`: hardware, stream dumps and fault injection."""

import os
import tomllib
from pathlib import Path
from typing import Any, Literal

from pydantic import Field, ValidationError, model_validator

from hal import OptionError
from hal_npu_sim.hardware import PRESETS, Count, Hardware, NonNegativeNumber, Settings


class FaultHints(Settings):
    """The fault injection hints, which are the only ones that can be set per run."""

    fault: Literal["busy", "offline", "hang", "crash", "lost"] | None = None
    fault_after: Count = Field(default=0, ge=0)
    """The number of runs that succeed before the fault is injected."""
    busy_seconds: NonNegativeNumber = 0.1


class Hints(Hardware, FaultHints):
    """All hints. Explicit fields override the `config` file, which overrides the `preset`."""

    preset: str = "default"
    config: Path | None = Field(default=None, exclude=True)
    """A TOML file of `Hardware` fields. It is read once, and serialized hints hold its values."""
    dump: Path | None = None
    """A directory to which each partition's command stream is written as text."""

    @model_validator(mode="before")
    @classmethod
    def _apply_config_and_preset(cls, fields: dict[str, Any]) -> dict[str, Any]:
        if isinstance(path := fields.get("config"), str | os.PathLike):
            fields = _read_config(Path(path).expanduser()) | fields
        return _get_preset(fields.get("preset", "default")) | fields


def _get_preset(name: object) -> dict[str, Any]:
    if not isinstance(name, str) or name not in PRESETS:
        raise OptionError(f"npu_sim has no preset {name!r}. Known: {', '.join(PRESETS)}")
    return PRESETS[name]


def _read_config(path: Path) -> dict[str, Any]:
    try:
        fields = tomllib.loads(path.read_text(encoding="utf-8-sig"))
        Hardware.model_validate({name: fields[name] for name in fields.keys() - {"preset"}})
    except ValidationError as error:
        first_error = error.errors()[0]
        message = f"{first_error['msg']}; got {first_error['input']!r}"
        if first_error["type"] == "extra_forbidden" and len(first_error["loc"]) == 1:
            message = f"unknown setting. Known: preset, {', '.join(Hardware.model_fields)}"
        raise OptionError(
            f"{path}: {'.'.join(map(str, first_error['loc']))!r}: {message}"
        ) from error
    except (OSError, ValueError) as error:
        message = getattr(error, "strerror", None) or f"invalid TOML or UTF-8: {error}"
        raise OptionError(f"cannot read the npu_sim config {path}: {message}") from error
    if not fields:
        raise OptionError(f"the npu_sim config {path} contains no settings")
    return fields
