"""The one registry of handlers that repair inherited state in a forked child process."""

from __future__ import annotations

import ctypes
import os
import sys
import threading
import weakref
from collections.abc import Callable
from functools import cached_property
from typing import Any, TypeVar

OwnerT = TypeVar("OwnerT")

_locks: weakref.WeakSet[Any] = weakref.WeakSet()
_handlers: weakref.WeakKeyDictionary[Any, Callable[[Any], object]] = weakref.WeakKeyDictionary()


def register_fork_handler(owner: OwnerT, handler: Callable[[OwnerT], object]) -> None:
    """Call `handler(owner)` in each forked child, for as long as `owner` is alive.

    `owner` is referenced weakly, so pass a function or an unbound method as `handler`. Handlers run
    in registration order, after fork-safe locks are released. An owner has one handler.
    """
    _handlers[owner] = handler


def leak_object(value: object) -> None:
    """Keep `value` from being destroyed, even at exit.

    In a forked child, a driver's destructor would wait for threads that exist only in the parent.
    """
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))


def create_fork_safe_lock() -> threading.RLock:
    """Create a reentrant lock that is released in a forked child if another thread held it.

    The state that the lock protects must be valid at every point at which its owner can be
    suspended, because the owner's thread does not exist in the child.
    """
    lock = threading.RLock()
    _locks.add(lock)
    return lock


def _find_cached_property_locks() -> list[Any]:
    """Return the lock of each `cached_property` in hal and its plugins.

    Python 3.11 holds one lock per `cached_property` while it computes a value.
    """
    if sys.version_info >= (3, 12):
        return []
    return [
        attribute.lock  # type: ignore[attr-defined]
        for module_name, module in sys.modules.copy().items()
        if module_name.partition(".")[0].partition("_")[0] == "hal"
        for member in getattr(module, "__dict__", {}).values()
        if issubclass(type(member), type) and member.__module__ == module_name
        for attribute in vars(member).values()
        if type(attribute) is cached_property
    ]


def _run_fork_handlers() -> None:
    for lock in (*_locks, *_find_cached_property_locks()):
        if not lock._is_owned():  # the forking thread still releases the locks that it holds
            lock._at_fork_reinit()
    for owner, handler in list(_handlers.items()):
        handler(owner)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_run_fork_handlers)
