"""`MLTensor`: memory that a context's graphs read and write."""

from __future__ import annotations

from typing import Self

from hal.plugin.tensor import Tensor
from hal.webnn.arguments import Shape
from hal.webnn.datatypes import MLOperandDataType, parse_data_type
from hal.webnn.errors import ValidationError
from hal.webnn.state import ContextState


class MLTensor:
    """A tensor on a context's device. Create one with `MLContext.create_tensor`."""

    def __init__(
        self,
        state: ContextState,
        storage: Tensor,
        *,
        readable: bool = False,
        writable: bool = False,
        constant: bool = False,
    ) -> None:
        self._state = state
        self._storage = storage
        self._data_type = parse_data_type(storage.desc.dtype)
        self._shape = storage.desc.static_shape or ()
        self._readable, self._writable, self._constant = readable, writable, constant
        self._is_destroyed = False
        self._error: Exception | None = None
        """The error of the last write or dispatch into this tensor, if that failed."""

    @property
    def shape(self) -> Shape:
        """The size of each axis."""
        return self._shape

    @property
    def data_type(self) -> MLOperandDataType:
        """The type of its elements."""
        return self._data_type

    @property
    def readable(self) -> bool:
        """Whether `read_tensor` accepts this tensor."""
        return self._readable

    @property
    def writable(self) -> bool:
        """Whether `write_tensor` accepts this tensor."""
        return self._writable

    @property
    def constant(self) -> bool:
        """Whether it is from `create_constant_tensor`, and valid only for `builder.constant`."""
        return self._constant

    def destroy(self) -> None:
        """Release the memory after the queued operations on it have run. Idempotent."""
        if not self._is_destroyed:
            self._is_destroyed = True
            self._state.evict_dispatches(self)
            self._state.timeline.run_or_submit(self._storage.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.destroy()

    def __repr__(self) -> str:
        return f"<MLTensor {self.data_type}{list(self.shape)}>"


def validate_tensor(name: str, tensor: object, state: ContextState) -> MLTensor:
    """Return `tensor` if it is a live MLTensor of the context with `state`, and raise otherwise."""
    if not isinstance(tensor, MLTensor):
        raise ValidationError(f"{name} must be an MLTensor, not {type(tensor).__name__}")
    if tensor._state is not state:
        raise ValidationError(f"{name} is from another context")
    if tensor._is_destroyed:
        raise ValidationError(f"{name} is destroyed{state.format_lost_suffix()}")
    return tensor
