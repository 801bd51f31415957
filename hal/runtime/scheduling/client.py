"""What a device queue needs from the model that submitted a request."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from hal.plugin.executor import RunContext
from hal.runtime.recovery.supervisor import Supervisor

if TYPE_CHECKING:
    from hal.runtime.scheduling.batcher import Batcher


@dataclass(frozen=True, eq=False)
class QueueClient:
    """One model, as a client of device queues."""

    name: str
    thread_count: int
    """The number of cores that one run occupies on a CPU."""
    supervisor: Supervisor
    batcher: Batcher | None

    def run_feeds(self, feeds: list[Sequence[Any]], context: RunContext) -> list[Sequence[Any]]:
        """Return all outputs for each feed, which is the input list of one request."""
        if len(feeds) == 1 or self.batcher is None:
            return [self.supervisor.run(feeds[0], context)]
        return self.batcher.run(feeds, context)
