"""Checks that inputs stay unmodified and that outputs belong to the caller."""

from collections.abc import Iterator, Sequence
from itertools import combinations
from typing import Any

import numpy as np

from hal.compare import Tolerance, compare_values
from hal.conformance.case import Feed, RunOutputs
from hal.errors import BackendError


def check_identical(message: str, actual: Any, expected: Any) -> None:
    """Compare two dicts or lists bitwise. The error appends the key, or the 1-based index."""
    for key in actual if isinstance(actual, dict) else range(len(actual)):
        if not _are_identical(actual[key], expected[key]):
            raise BackendError(f"{message} {key + 1 if isinstance(key, int) else repr(key)}")


def check_no_aliasing(feeds: Sequence[Feed], runs: RunOutputs) -> None:
    """Raise `BackendError` unless each output is writable and shares memory with no other array."""
    inputs = [x for feed in feeds for x in _iter_arrays(list(feed.values()))]
    outputs = list(_iter_arrays(runs))
    if any(np.may_share_memory(x, y) for x in inputs for y in outputs):
        raise BackendError("an output shares memory with an input")
    if any(np.may_share_memory(*pair) for pair in combinations(outputs, 2)):
        raise BackendError("an output shares memory with another, or with an earlier run's")
    if not all(y.flags.writeable for y in outputs):
        raise BackendError("an output is read-only, but outputs belong to the caller")


def _are_identical(actual: Any, expected: Any) -> bool:
    if isinstance(actual, list):
        return len(actual) == len(expected) and all(map(_are_identical, actual, expected))
    if isinstance(actual, np.ndarray) and actual.dtype.kind != "O":
        return (actual.shape, actual.tobytes()) == (expected.shape, expected.tobytes())
    return compare_values(actual, expected, Tolerance()).ok


def _iter_arrays(value: Any) -> Iterator[Any]:
    if isinstance(value, np.ndarray):
        yield value
    for item in value if isinstance(value, list) else ():
        yield from _iter_arrays(item)
