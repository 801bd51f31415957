"""An open device: its buffers, pipelines and queue, and the translation of wgpu's errors.

wgpu aborts the process if a submitted command uses a destroyed or mapped buffer, or is submitted
twice. So buffers are only ever dropped, a `Readback` abandons a buffer whose mapping was
interrupted, and every command buffer is finished and submitted in `Gpu.submit`.
"""

from __future__ import annotations

import operator
import re
import threading
import weakref
from collections import OrderedDict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import chain, repeat
from types import TracebackType
from typing import Any

import numpy as np
import wgpu

from hal import BackendError, DeviceLostError
from hal.plugin import Array, leak_object, register_fork_handler
from hal_gpu.errors import OutOfMemoryError
from hal_gpu.runtime.adapters import check_not_forked
from hal_gpu.runtime.native import Mapping, create_shader_module
from hal_gpu.runtime.program import Dispatch
from hal_gpu.runtime.weights import Weights
from hal_gpu.target import DType, Target, compute_buffer_size, get_storage_dtype, pad_buffer_size

_USAGE = wgpu.BufferUsage
STORAGE = _USAGE.STORAGE | _USAGE.COPY_SRC | _USAGE.COPY_DST
_MAX_CACHED_PIPELINES = 512
_MAX_PENDING_UPLOAD_BYTES = 16 << 20
_CONTEXT_LINE_COUNT = 4
# wgpu uses one type for most errors, so only their messages distinguish them.
_DEVICE_LOST_PATTERN = re.compile("device (is |was )?lost", re.IGNORECASE)
_OUT_OF_MEMORY_PATTERN = re.compile("not enough memory|out of memory", re.IGNORECASE)


ReadbackItem = tuple[Any, DType, tuple[int, ...]]
"""A buffer, with the type and shape of the array at its start."""


def grow_capacity(capacity: int, required: int, limit: int) -> int:
    """Return a capacity of at least `required` bytes. It grows geometrically, up to `limit`."""
    if required <= capacity:
        return capacity
    return max(required, min(capacity * 3 // 2, limit) // 32 * 32)


class Gpu:
    """Use it in a `with` block, which refuses a forked process and translates wgpu's errors."""

    def __init__(self, adapter: Any, target: Target) -> None:
        self.target = target
        self.name = adapter.info["device"]
        self.lost = False
        self.timings: dict[str, dict[str, float]] = {}
        """The autotuner's measurements on this device."""
        self._lock = threading.Lock()
        self._pipelines: OrderedDict[str, tuple[Any, Any]] = OrderedDict()
        self._constants: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
        # On the main thread, wgpu-py's callback would swallow a KeyboardInterrupt and hang.
        with self, ThreadPoolExecutor(1) as pool:
            request = pool.submit(
                adapter.request_device_sync, required_features=sorted(target.features)
            )
            self.device = request.result()
        self.queue = self.device.queue
        register_fork_handler(self, leak_object)

    def __enter__(self) -> Gpu:
        check_not_forked()
        if self.lost:
            raise self.create_lost_error()
        return self

    def __exit__(
        self, error_type: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if not isinstance(error, wgpu.GPUError | RuntimeError):
            return
        text = " ".join(str(error).split())
        if _DEVICE_LOST_PATTERN.search(text):
            self.lost = True
            raise self.create_lost_error() from error
        if isinstance(error, MemoryError) or _OUT_OF_MEMORY_PATTERN.search(text):
            raise OutOfMemoryError(
                f"{self.name} is out of memory; close other models and tensors, or use a smaller "
                f"batch or allow_fp16 ({text})"
            ) from error
        raise BackendError(f"{self.name} reported: {text}") from error

    def create_lost_error(self) -> DeviceLostError:
        """Create the error that work on a lost device raises."""
        return DeviceLostError(
            f"the GPU {self.name} was lost, with its models and tensors; create them again"
        )

    def create_buffer(self, size: int, usage: int = STORAGE) -> Any:
        """Create a zero-filled buffer."""
        return self.device.create_buffer(size=pad_buffer_size(size), usage=usage)

    def write(self, buffer: Any, array: Array) -> None:
        """Queue a copy of a contiguous array, widened to the type that the device holds it in."""
        data = array.astype(get_storage_dtype(array.dtype), copy=False)
        if data.nbytes % 4:
            data = np.append(data, data.dtype.type(0))
        if data.size:
            self.queue.write_buffer(buffer, 0, data.reshape(-1))

    def upload_constants(self, weights: Weights) -> dict[str, Any]:
        """Return a buffer for each digest. Those that an open program holds are shared."""
        buffers, pending_bytes = {}, 0
        with self._lock:
            for digest, read in weights.items():
                buffer = self._constants.get(digest)
                if buffer is None:
                    content = read()
                    buffer = self.create_buffer(content.nbytes)
                    self.queue.write_buffer(buffer, 0, content)
                    self._constants[digest] = buffer
                    pending_bytes += content.nbytes
                if (
                    pending_bytes > _MAX_PENDING_UPLOAD_BYTES
                ):  # wgpu holds a second copy until the next submit
                    self.submit(self.device.create_command_encoder())
                    pending_bytes = 0
                buffers[digest] = buffer
        return buffers

    def submit(self, encoder: Any) -> None:
        """Queue an encoder's commands. `finish` reports invalid ones, and does not abort."""
        self.queue.submit([encoder.finish()])

    def get_pipeline(self, source: str, dispatch: Dispatch) -> tuple[Any, Any]:
        """Return a shader's pipeline and bind group layout, from an LRU cache if possible."""
        with self._lock:
            pipeline = self._pipelines.get(source)
        pipeline = pipeline or self._compile_pipeline(source, dispatch)
        with self._lock:
            self._pipelines[source] = pipeline
            self._pipelines.move_to_end(source)
            if len(self._pipelines) > _MAX_CACHED_PIPELINES:
                self._pipelines.popitem(last=False)
        return pipeline

    def _compile_pipeline(self, source: str, dispatch: Dispatch) -> tuple[Any, Any]:
        binding_types = ["uniform"] + ["read-only-storage"] * len(dispatch.reads)
        entries = [
            {
                "binding": index,
                "visibility": wgpu.ShaderStage.COMPUTE,
                "buffer": {"type": binding_type},
            }
            for index, binding_type in enumerate(binding_types + ["storage"] * len(dispatch.writes))
        ]
        group = self.device.create_bind_group_layout(entries=entries)
        layout = self.device.create_pipeline_layout(bind_group_layouts=[group])
        try:
            stage = {"module": create_shader_module(self.device, source)}
            return self.device.create_compute_pipeline(layout=layout, compute=stage), group
        except wgpu.GPUError as error:
            if _DEVICE_LOST_PATTERN.search(str(error)) or _OUT_OF_MEMORY_PATTERN.search(str(error)):
                raise
            raise BackendError(_format_shader_error(source, dispatch.nodes, str(error))) from error


class Readback:
    """Copies a list of buffers to the host, through reusable staging buffers."""

    def __init__(self, gpu: Gpu, items: Sequence[ReadbackItem] = ()) -> None:
        self._gpu = gpu
        self._staging: list[Mapping] = []
        self.set_items(items)

    def set_items(self, items: Sequence[ReadbackItem]) -> None:
        """Set the arrays that `submit` reads. Staging buffers that are large enough are kept."""
        self._items = []
        self._sizes = [0]
        for buffer, dtype, shape in items:
            size = compute_buffer_size(dtype, shape)
            if self._sizes[-1] + size > self._gpu.target.buffer_bytes:
                self._sizes.append(0)
            self._items.append((buffer, dtype, shape, len(self._sizes) - 1, self._sizes[-1], size))
            self._sizes[-1] += size
        capacities = [mapping.buffer.size for mapping in self._staging]
        if len(capacities) != len(self._sizes) or any(map(operator.gt, self._sizes, capacities)):
            self._staging = []
            grow = partial(grow_capacity, limit=self._gpu.target.buffer_bytes)
            self._sizes = list(map(grow, chain(capacities, repeat(0)), self._sizes))

    def submit(self, encoder: Any) -> list[Array]:
        """Submit the encoder's commands, wait for them, and return new arrays."""
        gpu, staging, self._staging = self._gpu, self._staging, []
        if not staging:
            usage = _USAGE.MAP_READ | _USAGE.COPY_DST
            staging = [Mapping(gpu.device, gpu.create_buffer(size, usage)) for size in self._sizes]
        for buffer, _, _, staging_index, offset, size in self._items:
            encoder.copy_buffer_to_buffer(buffer, 0, staging[staging_index].buffer, offset, size)
        gpu.submit(encoder)
        mapped = [mapping.open() for mapping in staging]
        arrays = [
            np.ndarray(shape, get_storage_dtype(dtype), mapped[staging_index], offset).astype(dtype)
            for _, dtype, shape, staging_index, offset, _ in self._items
        ]
        for mapping in staging:
            mapping.close()
        self._staging = staging
        return arrays


def _format_shader_error(source: str, nodes: Sequence[str], message: str) -> str:
    """Quote the source at the line that naga underlines, or else at the function it names."""
    location = re.search(r"(\d+) │.*\n[ │]*\^", message) or re.search(r"┌─ \S*:(\d+):", message)
    lines = source.splitlines()
    error_line = int(location[1]) if location else 0
    excerpt = (
        f"{'>' if number == error_line else ' '} {number:4} | {line}"
        for number, line in enumerate(lines, 1)
        if not error_line or abs(number - error_line) <= _CONTEXT_LINE_COUNT
    )
    return "\n".join([f"the shader for {', '.join(nodes)} does not compile:", *excerpt, message])
