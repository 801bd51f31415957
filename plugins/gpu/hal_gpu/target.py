"""An adapter's limits and types, as the compiler needs them."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from hal.plugin import Device, get_dtype_name, get_integer_range

FEATURES = ("shader-f16", "shader-int64", "timestamp-query")
"""The optional features that are used where present."""

LIMITS = {
    "binding_bytes": "max-storage-buffer-binding-size",
    "buffer_bytes": "max-buffer-size",
    "bindings": "max-storage-buffers-per-shader-stage",
    "workgroups": "max-compute-workgroups-per-dimension",
    "threads": "max-compute-invocations-per-workgroup",
    "shared_bytes": "max-compute-workgroup-storage-size",
}
"""The fields of `Target`, and the WebGPU limits that they come from."""

MAX_LOOP_ITERATIONS = 60_000
"""The limit over all loops of one invocation. Mesa 22 silently exits loops after 65,535."""

MAX_WORK_PER_SUBMIT = 2**34
"""In multiplications of a matrix product. This takes less than a second on a slow GPU.

Windows resets a GPU whose job takes two seconds, and other systems have such watchdogs too.
"""

_MAX_BINDINGS = 24
"""Metal has 31 slots for buffers of all kinds, and wgpu may report them all for each kind."""

DType = np.dtype[Any]


@dataclass(frozen=True)
class Target:
    """The features and limits of one adapter."""

    features: frozenset[str]
    software: bool
    binding_bytes: int
    buffer_bytes: int
    bindings: int
    workgroups: int
    threads: int
    shared_bytes: int

    @classmethod
    def from_device(cls, device: Device) -> Target:
        """Read the target from `device.details`."""
        limits = {field: int(device.details[name]) for field, name in LIMITS.items()}
        limits["bindings"] = min(limits["bindings"], _MAX_BINDINGS)
        return cls(frozenset(device.details["features"].split()), device.simulated, **limits)

    @property
    def tensor_bytes(self) -> int:
        """The size of the largest tensor. Kernels count elements in 32 bits, with a margin."""
        return min(self.binding_bytes, self.buffer_bytes, 2**31)

    def is_emulated(self, dtype: DType) -> bool:
        """Return whether `dtype` is int64 and must be emulated with two 32-bit words."""
        return dtype == np.int64 and "shader-int64" not in self.features

    def check_dtype(self, dtype: DType) -> str | None:
        """Return the reason why kernels cannot use `dtype` on this adapter, or None."""
        stored = get_storage_dtype(dtype)
        if stored is None:
            return f"the gpu backend has no {get_dtype_name(dtype)} type"
        feature = {2: "shader-f16", 8: "shader-int64"}.get(stored.itemsize)
        if feature and feature not in self.features and not self.is_emulated(dtype):
            return f"{dtype.name} needs the feature {feature}, which this adapter lacks"
        return None


@cache
def get_storage_dtype(dtype: DType) -> DType | None:
    """Return the type that stores `dtype` on the device, where small integers are widened."""
    if dtype.name in ("float32", "float16", "int64", "uint64"):
        return dtype
    bounds = (0, 1) if dtype.kind == "b" else get_integer_range(dtype)
    return None if bounds is None else np.dtype(np.int32 if bounds[0] else np.uint32)


def pad_buffer_size(size: int) -> int:
    """Round `size` up to a nonzero whole number of vectors."""
    return max(-(-size // 32) * 32, 32)


def compute_buffer_size(dtype: DType, shape: tuple[int, ...]) -> int:
    """Return the size of the buffer that holds an array on the device."""
    stored = get_storage_dtype(dtype)
    return pad_buffer_size(math.prod(shape) * (dtype if stored is None else stored).itemsize)
