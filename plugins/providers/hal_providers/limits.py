"""Limits on a partition's dynamic input sizes, which the executor checks before each run."""

from collections.abc import Sequence
from typing import Any

from pydantic import BaseModel

from hal import UnsupportedError
from hal.plugin import TensorDesc

MAX_DYNAMIC_SIZE = 2**22
"""The bound on a dynamic dimension that the integer range analysis assumes."""

NONEMPTY_GUARD_NAME = "nonempty_guard"
"""Part of the name of each node that fails if an intermediate tensor is empty."""


class InputLimits(BaseModel):
    """Indices of the inputs that each limit applies to."""

    nonempty: list[int] = []
    bounded: list[int] = []
    """No dimension may exceed `MAX_DYNAMIC_SIZE`."""

    def check_inputs(self, inputs: Sequence[Any], descs: Sequence[TensorDesc]) -> None:
        """Raise `UnsupportedError` if the provider would crash or be wrong on `inputs`."""
        for index in self.nonempty:
            if not inputs[index].size:
                raise UnsupportedError(
                    f"the provider cannot run on an empty tensor, and {descs[index].name!r} has "
                    f"the shape {inputs[index].shape}"
                )
        for index in self.bounded:
            if max(inputs[index].shape, default=0) > MAX_DYNAMIC_SIZE:
                raise UnsupportedError(
                    f"the provider computes exactly with sizes up to {MAX_DYNAMIC_SIZE:,}, and "
                    f"{descs[index].name!r} has the shape {inputs[index].shape}"
                )
