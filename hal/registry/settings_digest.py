"""Distinguishes registered plugins with equal source by the values that their code reads."""

from __future__ import annotations

import inspect
from collections import deque
from collections.abc import Iterator, Mapping
from enum import Enum
from functools import partial
from pathlib import PurePath
from types import CodeType, FunctionType, SimpleNamespace
from typing import Any

import numpy as np
from pydantic import BaseModel

from hal.storage.hashing import compute_digest

_SCALAR_TYPES = (str, bytes, int, float, Enum, PurePath, np.generic, np.dtype)


def compute_settings_digest(plugin: Any, package_name: str) -> str:
    """Hash the data in a plugin's attributes, closures and referenced globals.

    Classes and functions of `package_name` are traversed. Others contribute only their name.
    """

    def is_in_package(module: str | None) -> bool:
        return (module or "").partition(".")[0] == package_name.partition(".")[0]

    tokens: list[str] = []
    visited: dict[int, Any] = {}  # keeps each object alive, so that its id is not reused
    queue = deque([plugin])
    while queue:
        value = queue.popleft()
        if issubclass(type(value), _SCALAR_TYPES):
            tokens.append(repr(value))
        elif id(value) not in visited:
            visited[id(value)] = value
            has_own_name = (
                inspect.isclass(value) or inspect.isroutine(value) or type(value) is np.ufunc
            )
            owner = value if has_own_name or inspect.ismodule(value) else type(value)
            tokens.append(getattr(owner, "__name__", ""))
            module = owner.__name__ if inspect.ismodule(owner) else getattr(owner, "__module__", "")
            queue += _list_children(value, is_plugin_code=value is plugin or is_in_package(module))
    return compute_digest(ascii(tokens))


def _list_children(value: Any, *, is_plugin_code: bool) -> list[Any]:
    if isinstance(value, Mapping):
        return [len(value), *value.items()]
    if isinstance(value, list | tuple):
        return [len(value), *value]
    if isinstance(value, set | frozenset):
        return [len(value), *sorted(value, key=repr)]
    if isinstance(value, np.ndarray):
        return [value.dtype, value.shape, compute_digest(value.tobytes())]
    if isinstance(value, staticmethod | classmethod) or inspect.ismethod(value):
        return [value.__func__, getattr(value, "__self__", None)]
    if isinstance(value, partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, property):
        return [value.fget]
    if not (is_plugin_code or isinstance(value, BaseModel | SimpleNamespace)):
        return []
    if isinstance(value, FunctionType):
        global_values = [value.__globals__.get(name) for name in _iter_global_names(value.__code__)]
        cells = [cell.cell_contents for cell in value.__closure__ or () if _is_cell_bound(cell)]
        return [
            value.__code__.co_firstlineno,
            value.__defaults__,
            value.__kwdefaults__,
            global_values,
            cells,
        ]
    attributes = getattr(value, "__dict__", {})
    types = value.__bases__ if inspect.isclass(value) else type(value)
    return [types, *(item for item in attributes.items() if not _is_interpreter_attribute(*item))]


def _is_interpreter_attribute(name: str, value: Any) -> bool:
    """Return whether `name` is a dunder attribute other than a method.

    From Python 3.14, `__annotate_func__` is a function that references the class's namespace.
    """
    method = isinstance(value, FunctionType) and not name.startswith("__annotate")
    return name.startswith("__") and not method


def _is_cell_bound(cell: Any) -> bool:
    try:
        cell.cell_contents  # noqa: B018
    except ValueError:
        return False
    return True


def _iter_global_names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _iter_global_names(inner)
