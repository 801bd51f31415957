"""The options of `hal.compile`."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from pydantic import (
    BaseModel,
    BeforeValidator,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    StrictBool,
    ValidationError,
)

from hal.descriptors import FrozenModel
from hal.errors import DeviceLostError, OptionError, format_choices

Power = Literal["default", "high-performance", "low-power"]
Priority = Literal["low", "medium", "high"]
Hints = dict[str, dict[str, Any]]
DimChoice = NonNegativeInt | tuple[NonNegativeInt, NonNegativeInt] | str | None
"""In `shapes`: a size, a (minimum, maximum) range, a new name, or None to leave it as it is."""

SettingsT = TypeVar("SettingsT", bound=BaseModel)


def _parse_backend_names(value: Any) -> Any:
    """Accept "gpu,cpu", or a list of names or of backends."""
    if isinstance(value, str):
        return [name.strip() for name in value.split(",") if name.strip()]
    if isinstance(value, list | tuple):
        return [getattr(item, "name", item) for item in value]
    return [value.name] if hasattr(value, "name") else value


def _dump_if_model(value: Any) -> Any:
    return value.model_dump(exclude_unset=True) if isinstance(value, BaseModel) else value


class Options(FrozenModel):
    """How to place and compile a model. docs/api.md explains each option."""

    backends: Annotated[
        Annotated[tuple[str, ...], Field(min_length=1)] | None,
        BeforeValidator(_parse_backend_names),
    ] = None
    power: Power = "default"
    priority: Priority = "medium"
    allow_fp16: bool = False
    shapes: dict[str, tuple[DimChoice, ...]] = {}
    exclude: dict[str, tuple[str, ...]] = {}
    max_partitions: NonNegativeInt | None = None
    threads: PositiveInt | None = None
    cache: StrictBool | Path = True
    hints: dict[str, Annotated[dict[str, Any], BeforeValidator(_dump_if_model)]] = {}
    isolate: bool = False
    max_batch: PositiveInt | None = None
    on_device_lost: Callable[[DeviceLostError], object] | None = Field(default=None, exclude=True)
    compile_timeout: PositiveFloat = 600.0

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Options:
        """Validate a caller's keywords, with `HAL_BACKENDS` as the default for `backends`."""
        if values.get("backends") is None and (names := os.environ.get("HAL_BACKENDS", "").strip()):
            values = {**values, "backends": names}
        return validate_settings(cls, values, "option")

    @property
    def thread_count(self) -> int:
        """`threads`, or else what the affinity mask and the container's quota allow."""
        return self.threads or count_available_cpus()


def validate_settings(
    model: type[SettingsT], values: Mapping[str, Any] | BaseModel, setting_kind: str
) -> SettingsT:
    """Parse a user's `values` as `model`. An `OptionError` calls a bad one a `setting_kind`."""
    settings = _dump_if_model(values)
    field_names = [field.alias or name for name, field in model.model_fields.items()]
    for name in settings:
        if name not in field_names and model.model_config.get("extra") != "allow":
            raise OptionError(
                f"unknown {setting_kind} {name!r}; {format_choices(name, field_names)}"
            )
    try:
        return model.model_validate(settings)
    except ValidationError as error:
        first_error = error.errors()[0]
        location = f" {first_error['loc'][0]!r}" if first_error["loc"] else ""
        raise OptionError(
            f"bad {setting_kind}{location}: {first_error['msg']}; got {first_error['input']!r}"
        ) from error


def count_available_cpus(cgroup_root: Path = Path("/sys/fs/cgroup")) -> int:
    """Count the processors that the affinity mask and the cgroup's quota allow."""
    if not hasattr(os, "sched_getaffinity"):
        return os.cpu_count() or 1
    counts = [len(os.sched_getaffinity(0))]
    groups = [Path()]
    with suppress(OSError, IndexError):
        own_group = Path(Path("/proc/self/cgroup").read_text().split("0::/")[1].strip())
        groups = [own_group, *own_group.parents]
    sources = [[group / "cpu.max"] for group in groups]
    sources.append([Path("cpu/cpu.cfs_quota_us"), Path("cpu/cpu.cfs_period_us")])  # cgroup v1
    for files in sources:
        with suppress(OSError, ValueError):  # no such file, or the quota is "max"
            quota, period = map(int, " ".join((cgroup_root / f).read_text() for f in files).split())
            if quota > 0:
                counts.append(math.ceil(quota / period))
    return min(counts)
