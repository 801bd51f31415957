"""The settings of a run of the kit."""

import tomllib
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, NonNegativeInt, PositiveFloat, PositiveInt, StringConstraints

from hal.descriptors import FrozenModel
from hal.errors import OptionError


def _read_known_failures(value: Any) -> Any:
    if not isinstance(value, str | Path):
        return value or {}
    try:
        return tomllib.loads(Path(value).read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        hint = 'Write UTF-8 lines such as "op/Conv/float32/7" = "the reason"'
        raise OptionError(f"cannot read the known failures in {value}: {error}. {hint}") from error


class Settings(FrozenModel):
    """Selects the cases, and how they run. docs/conformance.md describes each field."""

    cases: Annotated[
        tuple[str, ...], BeforeValidator(lambda v: [v] if isinstance(v, str) else v)
    ] = ()
    sample: PositiveInt | None = None
    known_failures: Annotated[
        dict[str, Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]],
        BeforeValidator(_read_known_failures),
    ] = {}
    hints: dict[str, Any] = {}
    seed: NonNegativeInt = 0
    timeout: PositiveFloat = 60
    plan_only: bool = False

    @property
    def selects_all_cases(self) -> bool:
        """Whether neither `cases` nor `sample` restricts the run."""
        return not (self.cases or self.sample)
