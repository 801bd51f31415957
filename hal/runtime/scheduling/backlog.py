"""The bounded priority queue of the requests that wait for one device."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterator
from itertools import islice
from typing import get_args

from hal.options import Priority
from hal.runtime.scheduling.request import Request

PRIORITIES: tuple[Priority, ...] = get_args(Priority)[::-1]
"""In descending order. The index of a priority is its level."""
MAX_REQUEST_COUNT = 1024
MAX_INPUT_BYTES = 256 << 20
"""Both limits apply to each priority separately, so a flood at one cannot block another."""
MAX_SKIP_COUNT = 16
"""A priority that has been skipped this many times is served next, which prevents starvation."""


class _PriorityLevel:
    def __init__(self) -> None:
        self.admitted: OrderedDict[Request, None] = OrderedDict()
        self.blocked: OrderedDict[Request, None] = OrderedDict()
        """The requests that exceed the limits. Their callers wait for admission."""
        self.byte_count = 0
        self.skip_count = 0

    def has_capacity(self, request: Request) -> bool:
        count = len(self.admitted)
        return not count or (
            count < MAX_REQUEST_COUNT and self.byte_count + request.byte_count <= MAX_INPUT_BYTES
        )

    def admit_request(self, request: Request) -> None:
        self.admitted[request] = None
        self.byte_count += request.byte_count

    def admit_blocked_requests(self) -> None:
        while self.blocked and self.has_capacity(request := next(iter(self.blocked))):
            self.admit_request(request)
            del self.blocked[request]
            request.mark_admitted()


class Backlog:
    """Orders requests by priority, then by arrival. The caller must hold the queue's lock."""

    def __init__(self) -> None:
        self._levels = [_PriorityLevel() for _ in PRIORITIES]
        self.size = 0

    def __iter__(self) -> Iterator[Request]:
        for level in self._levels:
            yield from level.admitted
            yield from level.blocked

    def add(self, request: Request, *, ignore_limits: bool = False) -> None:
        """Add `request`. If its priority level is full, set `request.is_blocked`."""
        level = self._levels[request.priority_level]
        if ignore_limits or (not level.blocked and level.has_capacity(request)):
            level.admit_request(request)
        else:
            request.is_blocked = True
            level.blocked[request] = None
        self.size += 1

    def remove(self, request: Request) -> None:
        """Remove `request` if it is present, and admit the blocked requests that then fit."""
        level = self._levels[request.priority_level]
        if request in level.admitted:
            del level.admitted[request]
            level.byte_count -= request.byte_count
        elif request in level.blocked:
            del level.blocked[request]
        else:
            return
        self.size -= 1
        level.admit_blocked_requests()

    def restore_invariants(self) -> None:
        """Complete an `add` or a `remove` that an exception interrupted."""
        for level in self._levels:
            for request in level.admitted:
                level.blocked.pop(request, None)
                request.mark_admitted()
            level.byte_count = sum(request.byte_count for request in level.admitted)
            level.admit_blocked_requests()
        self.size = sum(1 for _ in self)

    def pop_batch(self) -> list[Request]:
        """Remove the next request, and those of its priority that can be batched with it."""
        level = self._select_level()
        first = next(iter(level.admitted))
        batch = [first]
        if first.batch_key is not None and (batcher := first.client.batcher):
            matches = (r for r in level.admitted if r.batch_key == first.batch_key)
            batch = list(islice(matches, batcher.get_max_request_count(first.row_count)))
            del batch[batcher.round_request_count(len(batch)) :]
        for request in batch:
            self.remove(request)
        return batch

    def _select_level(self) -> _PriorityLevel:
        """Return the highest starved level, or else the highest one that has requests."""
        levels = [level for level in self._levels if level.admitted]
        selected = levels[0]
        for level in reversed(levels):
            if level.skip_count >= MAX_SKIP_COUNT:
                selected = level
        for level in self._levels:
            is_skipped = level.admitted and level is not selected
            level.skip_count = level.skip_count + 1 if is_skipped else 0
        return selected
