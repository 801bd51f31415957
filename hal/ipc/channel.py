"""Messages between two processes: the payload is in shared memory, and a socket carries headers."""

from __future__ import annotations

import mmap
import os
import pickle
import socket
import struct
import sys
from collections.abc import Sequence
from typing import IO, Any

import numpy as np

from hal.descriptors import Array

_HEADER = struct.Struct("<QQQQ?")
"""The size of the mapping, then the message's offset, pickle size, buffer count and `zero_copy`."""
_MIN_OUT_OF_BAND_BYTES = 4096
_MIN_MAPPING_BYTES = 1 << 16
_ALIGNMENT = 64


class Channel:
    """One endpoint of a half-duplex connection. Both directions use the same shared memory.

    The memory is anonymous, so it is freed with the last process that maps it. `send` never blocks.
    """

    def __init__(self, connection: socket.socket, memory_file: IO[bytes]) -> None:
        self._connection = connection
        self._memory_file = memory_file
        self._memory: mmap.mmap | None = None
        self._mapping_size = 0
        self._write_offset = 0
        """The end of the zero-copy arrays that this endpoint received, which `send` must skip."""
        self._header = b""

    def send(self, message: Any, *, zero_copy: bool = False) -> None:
        """Pickle `message`, copying its large arrays directly into the shared memory.

        With `zero_copy`, the receiver gets views of those arrays, which are valid until it replies.
        """
        buffers: list[memoryview] = []

        def collect_large_buffer(buffer: pickle.PickleBuffer) -> bool:
            view = buffer.raw()
            if view.nbytes < _MIN_OUT_OF_BAND_BYTES:
                return True  # serialize it in band
            buffers.append(view)
            return False

        pickled = pickle.dumps(message, 5, buffer_callback=collect_large_buffer)
        sizes = list(map(len, buffers))
        prefix = pickled + struct.pack(f"<{len(sizes)}Q", *sizes)
        start = self._write_offset
        offsets = _compute_offsets(start + len(prefix), sizes)
        if offsets[-1] > self._mapping_size:
            self._map_memory(max(2 * offsets[-1], _MIN_MAPPING_BYTES), extend_file=True)
        memory = self._memory
        assert memory is not None
        memory[start : start + len(prefix)] = prefix
        for offset, buffer in zip(offsets, buffers, strict=False):
            memory[offset : offset + len(buffer)] = buffer
        header = _HEADER.pack(self._mapping_size, start, len(pickled), len(sizes), zero_copy)
        self._connection.send(header)

    def poll(self, timeout: float | None) -> bool:
        """Return whether a message arrived within `timeout`. Raises `EOFError` on disconnection."""
        if self._connection.gettimeout() != timeout:
            self._connection.settimeout(timeout)
        while len(self._header) < _HEADER.size:
            try:
                chunk = self._connection.recv(_HEADER.size - len(self._header))
            except (TimeoutError, BlockingIOError):
                return False
            except OSError as error:
                raise EOFError from error
            if not chunk:
                raise EOFError
            self._header += chunk
        return True

    def receive(self) -> Any:
        """Return the message that `poll` reported. The caller owns its arrays, unless zero-copy."""
        mapping_size, start, pickle_size, buffer_count, zero_copy = _HEADER.unpack(self._header)
        self._header = b""
        if mapping_size != self._mapping_size:
            self._map_memory(mapping_size, extend_file=False)
        memory, end = self._memory, start + pickle_size
        assert memory is not None
        sizes = struct.unpack_from(f"<{buffer_count}Q", memory, end)
        offsets = _compute_offsets(end + 8 * buffer_count, sizes)
        self._write_offset = offsets[-1] if zero_copy else 0
        buffers = []
        for size, offset in zip(sizes, offsets, strict=False):
            view = np.frombuffer(memory, np.uint8, size, offset)
            buffers.append((view if zero_copy else view.copy()).data)
        return pickle.loads(memory[start:end], buffers=buffers)

    def release_pages(self) -> None:
        """Return the shared memory's pages to the system. Call it only between messages."""
        if self._memory is not None and sys.platform == "linux":
            self._memory.madvise(mmap.MADV_REMOVE)

    def close(self) -> None:
        """Close the socket and the shared memory."""
        self._connection.close()
        self._memory_file.close()
        self._memory = None

    def _map_memory(self, size: int, *, extend_file: bool) -> None:
        if extend_file and sys.platform != "win32":  # on Windows, mapping a file extends it
            os.ftruncate(self._memory_file.fileno(), size)
        self._memory, self._mapping_size = mmap.mmap(self._memory_file.fileno(), size), size


def encode_values(values: Sequence[Any]) -> list[tuple[Any, ...]]:
    """Convert arrays to tuples, which unpickle without the imports that `ndarray` needs."""
    # Not `value.data`: if a reference cycle holds a `PickleBuffer` of a memoryview, the garbage
    # collector clears the view while it is still exported, and the interpreter crashes.
    return [
        (value.shape, value.dtype.str, pickle.PickleBuffer(value))  # type: ignore[arg-type]
        if type(value) is np.ndarray and _is_raw_buffer(value)
        else (value,)
        for value in values
    ]


def decode_values(values: Sequence[tuple[Any, ...]]) -> list[Any]:
    """Invert `encode_values`."""
    return [np.ndarray(*value) if len(value) > 1 else value[0] for value in values]


def _is_raw_buffer(array: Array) -> bool:
    return array.flags.c_contiguous and array.dtype.isbuiltin == 1 and not array.dtype.hasobject


def _compute_offsets(start: int, sizes: Sequence[int]) -> list[int]:
    """Return the aligned offset of each buffer, followed by the end of the last one."""
    offsets = [start + -start % _ALIGNMENT]
    for size in sizes:
        offsets.append(offsets[-1] + size + -size % _ALIGNMENT)
    return offsets
