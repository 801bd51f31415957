"""Detects buffers that share memory, without comparing every pair."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from hal.descriptors import Array
from hal.plugin.tensor import HostTensor


class _Extent(NamedTuple):
    """The address range `[start, end)` that contains all elements of `array`."""

    start: int
    end: int
    array: Array
    is_output: bool


def has_overlap(outputs: Iterable[Any], inputs: Iterable[Any] = ()) -> bool:
    """Return whether an output shares memory with another output or with an input."""
    extents: list[_Extent] = []
    device_output_ids: set[int] = set()
    for buffers, is_output in ((outputs, True), (inputs, False)):
        for buffer in buffers:
            if isinstance(buffer, np.ndarray | HostTensor):
                if (array := np.asarray(buffer)).size:
                    extents.append(_compute_extent(array, is_output))
            elif id(buffer) in device_output_ids:
                return True
            elif is_output:
                device_output_ids.add(id(buffer))
    clusters: list[list[_Extent]] = []
    cluster_end = 0
    for extent in sorted(extents, key=lambda extent: extent.start):
        if extent.start >= cluster_end:
            clusters.append([])
        clusters[-1].append(extent)
        cluster_end = max(cluster_end, extent.end)
    return any(_has_shared_byte(cluster) for cluster in clusters if len(cluster) > 1)


def _compute_extent(array: Array, is_output: bool) -> _Extent:
    spans = [(size - 1) * stride for size, stride in zip(array.shape, array.strides, strict=True)]
    start = array.ctypes.data + sum(span for span in spans if span < 0)
    return _Extent(start, start + sum(map(abs, spans)) + array.itemsize, array, is_output)


def _has_shared_byte(cluster: Sequence[_Extent]) -> bool:
    """Compare byte by byte, because interleaved views such as columns can be disjoint."""
    if not any(extent.is_output for extent in cluster):
        return False
    start = cluster[0].start
    is_written = np.zeros(max(extent.end for extent in cluster) - start, bool)
    for _, _, array, is_output in sorted(cluster, key=lambda extent: not extent.is_output):
        shape, strides = (*array.shape, array.itemsize), (*array.strides, 1)
        flags: Array = np.ndarray(shape, bool, is_written, array.ctypes.data - start, strides)
        if flags.any():
            return True
        if is_output:
            flags[...] = True
    return False
