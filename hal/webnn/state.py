"""The state that a context shares with its builders, graphs and tensors."""

from __future__ import annotations

import asyncio
import weakref
from collections.abc import Generator
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

from hal.fork import create_fork_safe_lock
from hal.webnn.errors import InvalidStateError
from hal.webnn.timeline import Timeline


@dataclass(frozen=True)
class MLContextLostInfo:
    """The reason that a context can no longer be used."""

    message: str


class ContextLostFuture(Future[MLContextLostInfo]):
    """A `concurrent.futures.Future` that can also be awaited."""

    def __await__(self) -> Generator[Any, None, MLContextLostInfo]:
        return asyncio.wrap_future(self).__await__()


class _Resource(Protocol):
    def destroy(self) -> None: ...


class _Graph(_Resource, Protocol):
    def _evict_dispatches(self, tensor: object) -> None: ...


R = TypeVar("R", bound=_Resource)


class ContextState:
    """A context's timeline, its live resources, and whether it is lost. Thread-safe."""

    def __init__(self) -> None:
        self.timeline = Timeline()
        self.lock = create_fork_safe_lock()
        """Guards `graphs`, `tensors`, and changes to each graph's dispatch cache."""
        self.graphs: weakref.WeakSet[_Graph] = weakref.WeakSet()
        self.tensors: weakref.WeakSet[_Resource] = weakref.WeakSet()
        self.lost_message: str | None = None
        self.lost_future = ContextLostFuture()
        # A running future cannot be canceled, so one waiter's timeout does not affect the others.
        self.lost_future.set_running_or_notify_cancel()

    def register_resource(self, resource: R, resources: weakref.WeakSet[Any]) -> R:
        """Add `resource` to `resources`, which is `graphs` or `tensors`, and return it."""
        with self.lock:
            resources.add(resource)
        if self.lost_message is not None:  # the context was lost while `resource` was created
            resource.destroy()
            self.check_not_lost()
        return resource

    def evict_dispatches(self, tensor: object) -> None:
        """Remove the dispatches that use `tensor` from every graph's cache."""
        with self.lock:
            for graph in self.graphs:
                graph._evict_dispatches(tensor)

    def mark_lost(self, message: str) -> None:
        """Destroy all graphs and tensors, and resolve `lost_future`. Later calls do nothing."""
        with self.lock:
            if self.lost_message is not None:
                return
            self.lost_message = message
            resources = [*self.graphs, *self.tensors]
        for resource in resources:
            resource.destroy()
        self.lost_future.set_result(MLContextLostInfo(message))

    def check_not_lost(self) -> None:
        """Raise InvalidStateError if the context is lost."""
        if self.lost_message is not None:
            raise InvalidStateError(f"the context is lost: {self.lost_message}")

    def format_lost_suffix(self) -> str:
        """Return the end of a "destroyed" message: the cause if the context is lost, or ""."""
        if self.lost_message is None:
            return ""
        return f", because its context is lost: {self.lost_message}"
