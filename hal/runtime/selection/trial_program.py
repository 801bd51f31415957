"""What backend selection needs from the engine, which imports this package."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeVar

from hal.artifacts.manifest import Build
from hal.compilation.request import BenchmarkRequired, CompileRequest
from hal.planning.plan import Plan, StaticShapesRequired


class TrialProgram(Protocol):
    """A loaded build that no other thread closes while the benchmark runs."""

    build: Build
    plan: Plan

    def run(self, inputs: Sequence[Any]) -> Any:
        """Return the list of outputs."""

    def close(self) -> None:
        """Free the executors."""


ProgramT = TypeVar("ProgramT", bound=TrialProgram)
ProgramLoader = Callable[[CompileRequest], ProgramT | StaticShapesRequired | BenchmarkRequired]
