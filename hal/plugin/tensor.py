"""Memory that a model reads and writes in place."""

from __future__ import annotations

import mmap
import os
import tempfile
import weakref
from collections.abc import Callable
from typing import IO, TYPE_CHECKING, Any, Self

import numpy as np

from hal.arrays import convert_input
from hal.descriptors import Array, TensorDesc
from hal.errors import InputError

if TYPE_CHECKING:
    from numpy.typing import ArrayLike


class Tensor:
    """A tensor on a device. A plugin implements `upload`, `download` and `release`."""

    backend: object = None
    """The `Backend` whose device holds the tensor. Set by the core."""
    closed = False

    def __init__(self, desc: TensorDesc) -> None:
        self.desc = desc

    def write(self, array: ArrayLike) -> None:
        """Copy `array` into the tensor, with the validation and conversion of an input of `run`."""
        self.check_open()
        self.upload(convert_input(array, self.desc))

    def numpy(self) -> Array:
        """Return a copy of the content as a new array."""
        self.check_open()
        return self.download()

    def close(self) -> None:
        """Free the memory. Further calls have no effect."""
        if not self.closed:
            self.closed = True
            self.release()

    def check_open(self) -> None:
        """Raise `InputError` if it has been closed."""
        if self.closed:
            raise InputError(f"tensor {self.desc.name!r} is closed")

    def upload(self, array: Array) -> None:
        """Copy a contiguous array of the tensor's type and shape to the device."""
        raise NotImplementedError

    def download(self) -> Array:
        """Copy the content into a new array."""
        raise NotImplementedError

    def release(self) -> None:
        """Free the memory. Called once."""

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(self.numpy(), dtype)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.desc.name}: {self.desc}>"


class HostTensor(Tensor):
    """A tensor in host memory. `np.asarray` and DLPack give views of it, without a copy.

    Views stay valid after `close`: the memory is freed with the last view.
    """

    handle: tuple[int, int, int] | None = None
    """For shared memory, (fd, size, offset). The tensor owns the descriptor until `close`."""
    _close_fd: Callable[[], object] | None = None

    def __init__(self, desc: TensorDesc, array: Array | None = None) -> None:
        super().__init__(desc)
        self._array = np.zeros(desc.static_shape or (), desc.dtype) if array is None else array

    @classmethod
    def create_shared(cls, desc: TensorDesc) -> HostTensor:
        """Create a zero-filled tensor that other processes can map by its `handle`."""
        with create_anonymous_file() as file:
            file.truncate(desc.byte_size)
            return cls.from_fd(desc, file.fileno())

    @classmethod
    def from_fd(
        cls, desc: TensorDesc, fd: int, size: int | None = None, offset: int = 0
    ) -> HostTensor:
        """Map `size` bytes of `fd` from `offset` as a tensor. The caller still owns `fd`."""
        required_bytes = desc.byte_size or 0
        size = required_bytes if size is None else size
        subject = f"tensor {desc.name!r} ({desc}, {required_bytes} bytes)"
        if size < required_bytes or offset < 0 or offset % np.dtype(desc.dtype).itemsize:
            raise InputError(f"{subject} does not fit, aligned, in {size} bytes at offset {offset}")
        page_offset = offset % mmap.ALLOCATIONGRANULARITY
        try:
            memory = (
                mmap.mmap(fd, page_offset + size, offset=offset - page_offset)
                if size
                else bytearray(page_offset)
            )
            duplicate_fd = os.dup(fd)
        except (OSError, ValueError) as error:
            message = f"{subject} cannot map {size} bytes at offset {offset} of fd {fd}: {error}"
            raise InputError(message) from error
        tensor = cls(desc, np.ndarray(desc.static_shape or (), desc.dtype, memory, page_offset))
        tensor.handle = duplicate_fd, size, offset
        tensor._close_fd = weakref.finalize(tensor, os.close, duplicate_fd)
        return tensor

    def upload(self, array: Array) -> None:
        self._array[...] = array

    def download(self) -> Array:
        return self._array.copy()

    def release(self) -> None:
        if self._close_fd:
            self._close_fd()
        self.handle = None
        del self._array

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        self.check_open()
        return np.array(self._array, dtype, copy=copy)

    def __dlpack__(self, **options: Any) -> Any:
        return np.asarray(self).__dlpack__(**options)

    def __dlpack_device__(self) -> Any:
        return np.asarray(self).__dlpack_device__()


def create_anonymous_file() -> IO[bytes]:
    """Create an unnamed file, to use as shared memory."""
    if hasattr(os, "memfd_create"):  # even on Linux, conda's builds of Python lack it
        return open(os.memfd_create("hal"), "r+b", buffering=0)
    return tempfile.TemporaryFile(buffering=0)
