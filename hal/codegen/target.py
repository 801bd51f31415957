"""What the shared stages need to know about a code generator's hardware."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass

from hal.codegen.expressions import DType
from hal.codegen.views import Buffer
from hal.plugin import Op


@dataclass(frozen=True)
class Target(ABC):
    """A backend's limits and types. Lowering splits work to fit the limits, or declines."""

    name: str
    """The backend's name, for the reasons of declines."""
    max_buffer_bytes: int
    """At most 2**31, because indices have 32 bits."""
    max_kernel_buffers: int
    """The number of buffers that one kernel can access."""
    max_loop_iterations: int
    """The limit over all loops of one thread."""
    group_size: int
    """The threads in a group, unless a schedule chooses another number. A power of two."""
    has_cooperative_reductions: bool
    """Whether the threads of a group should share a reduction through local memory."""
    weight_panel_width: int
    """The number of columns in each panel of a matrix product's packed weights."""

    @abstractmethod
    def get_storage_dtype(self, dtype: DType) -> DType | None:
        """Return the type in which buffers hold `dtype`, or None if there is none."""

    @abstractmethod
    def check_dtype(self, dtype: DType) -> str | None:
        """Return the reason why kernels cannot access a buffer of `dtype`, or None."""

    @abstractmethod
    def check_operator(self, op: Op) -> str | None:
        """Return the reason why the renderer cannot handle the lowering of `op`, or None."""

    def get_element_dtype(self, buffer: Buffer) -> DType:
        """Return the type of the elements of `buffer` in memory."""
        if buffer.storage_dtype is not None:
            return buffer.storage_dtype
        dtype = self.get_storage_dtype(buffer.dtype)
        return buffer.dtype if dtype is None else dtype
