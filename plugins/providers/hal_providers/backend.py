"""The `Backend` for one device of a provider."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from pydantic import BaseModel, ConfigDict

from hal import BackendError, OptionError
from hal.plugin import Backend, Options
from hal_providers.catalog import GRAPH_CAPTURE_OPTIONS
from hal_providers.target import Target

if TYPE_CHECKING:
    from hal.plugin import Graph


class ProviderHints(BaseModel):
    """The provider's own options, under the names in its documentation."""

    model_config = ConfigDict(extra="allow", frozen=True)


class ProviderBackend(Backend):
    hints_model = ProviderHints

    def __init__(self, target: Target) -> None:
        self.name = target.provider.name
        super().__init__(target.device)
        self.target = target
        self.slow_compile = target.provider.slow_compile
        self._options = Options()
        self._hints: dict[str, Any] = {}

    @property
    def offline_reason(self) -> str | None:
        """The reason why the backend cannot run. The first read starts the provider."""
        return super().offline_reason or self.target.get_offline_reason()

    @offline_reason.setter
    def offline_reason(self, reason: str | None) -> None:
        Backend.offline_reason.fset(self, reason)  # type: ignore[attr-defined]

    def configured(self, options: Options, hints: ProviderHints) -> Backend:
        backend = copy.copy(self)
        backend._options, backend._hints = options, hints.model_dump()
        if backend._hints and (reason := self._check_hints(options, backend._hints)):
            raise OptionError(f"{self.name} rejects the hints {backend._hints}: {reason}")
        return backend

    def _check_hints(self, options: Options, hints: dict[str, Any]) -> str | None:
        target = self.target
        for name in hints.keys() & GRAPH_CAPTURE_OPTIONS:
            if str(hints[name]).lower() not in ("0", "false"):
                return (
                    f"{name} cannot be enabled, since a captured graph replays on fixed device "
                    "buffers, and would miss new inputs"
                )
        for name in hints.keys() & target.provider.rejected_options.keys():
            return f"{name} cannot be set, since {target.provider.rejected_options[name]}"
        if target.ep_device and "device_id" in hints:  # it would be ignored, or contradict the plan
            return "each of its devices is a backend, so choose one by its name in `hal devices`"
        return None if self.offline_reason else target.check_hints(options, hints)

    def supported(self, graph: Graph) -> Sequence[str | None]:
        from hal_providers.support import get_unsupported_reasons

        if offline := self.offline_reason:
            raise BackendError(f"{self.name} is offline: {offline}")
        return get_unsupported_reasons(graph, self.target, self._options, self._hints)
