"""A bounded cache of values that are compiled once per input shape."""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

from hal.fork import create_fork_safe_lock

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")

MAX_CACHED_SHAPES = 8
"""How many programs a model keeps open for backends that need static shapes."""


class ProgramCache(Generic[K, V]):
    """A thread-safe LRU cache in which a hit never waits for the compilation of another key.

    `close_value` is called on each value that is evicted or replaced.
    """

    def __init__(self, close_value: Callable[[V], object] = lambda value: None) -> None:
        self.write_lock = create_fork_safe_lock()
        """Held while a value is created or closed. Hold it to make several changes atomic."""
        self._lookup_lock = create_fork_safe_lock()
        self._values: OrderedDict[K, V] = OrderedDict()
        self._close_value = close_value

    def get(self, key: K) -> V | None:
        """Return the value for `key` and mark it as recently used, or return None."""
        with self._lookup_lock:
            value = self._values.get(key)
            if value is not None:
                self._values.move_to_end(key)
            return value

    def get_or_create(self, key: K, create: Callable[[K], V]) -> V:
        """Return the value for `key`. On a miss, one thread calls `create` while others wait."""
        if (value := self.get(key)) is None:
            with self.write_lock:
                if (value := self.get(key)) is None:
                    self.put(key, value := create(key))
        return value

    def put(self, key: K, value: V) -> None:
        """Store `value`, and evict the least recently used value if the cache is full."""
        with self.write_lock:
            with self._lookup_lock:
                old_value = self._values.get(key)
                self._values[key] = value
                if len(self._values) > MAX_CACHED_SHAPES:
                    _, old_value = self._values.popitem(last=False)
            if old_value is not None and old_value is not value:
                self._close_value(old_value)

    def pop(self, key: K) -> V:
        """Remove and return the value for `key`, without closing it."""
        with self._lookup_lock:
            return self._values.pop(key)

    def to_dict(self) -> dict[K, V]:
        """Return a copy of the entries, the least recently used first."""
        with self._lookup_lock:
            return dict(self._values)
