"""Frees the weights of discarded graphs.

An onnx_ir graph is a reference cycle, so its weights outlive it until a full garbage collection,
which a process that only runs models may never trigger.
"""

from __future__ import annotations

import gc
import threading
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import onnx_ir

MIN_COLLECTED_BYTES = 32 << 20
"""A full collection takes tens of milliseconds, which is too much for smaller weights."""


class _PendingWeights(threading.local):
    """Per thread, so that one thread's collection cannot reset the count of another's graphs."""

    byte_count = 0


_pending = _PendingWeights()


def track_weights(model: onnx_ir.Model) -> None:
    """Count the weights of a graph that is unreachable by this thread's next `collect_weights`."""
    tensors = (v.const_value for graph in model.graphs() for v in graph.initializers.values())
    _pending.byte_count += sum(tensor.nbytes for tensor in tensors if tensor is not None)


def collect_weights() -> None:
    """Run a full garbage collection if the tracked weights amount to `MIN_COLLECTED_BYTES`."""
    if _pending.byte_count >= MIN_COLLECTED_BYTES:
        _pending.byte_count = 0
        gc.collect()
