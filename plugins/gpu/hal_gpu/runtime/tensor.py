"""A tensor in the GPU's memory."""

from typing import Any

import numpy as np

from hal import InputError
from hal.plugin import Array, Tensor, TensorDesc
from hal_gpu.runtime.gpu import Gpu, Readback
from hal_gpu.target import compute_buffer_size


class GpuTensor(Tensor):
    """Row-major, with booleans and small integers widened to 32 bits."""

    def __init__(self, gpu: Gpu, desc: TensorDesc) -> None:
        super().__init__(desc)
        self._gpu = gpu
        self._dtype_and_shape = np.dtype(desc.dtype), desc.static_shape or ()
        size, max_size = compute_buffer_size(*self._dtype_and_shape), gpu.target.buffer_bytes
        if reason := gpu.target.check_dtype(self._dtype_and_shape[0]):
            raise InputError(f"tensor {desc.name!r} cannot be created: {reason}")
        if size > max_size:
            raise InputError(
                f"tensor {desc.name!r} needs {size:,} bytes, past the limit of {max_size:,} for a "
                f"buffer on {gpu.name}"
            )
        with gpu:
            self._buffer = gpu.create_buffer(size)

    def get_buffer(self, gpu: Gpu) -> Any:
        """Return the buffer for commands on `gpu`, which keep it alive past `close`."""
        buffer = self._buffer
        self.check_open()
        if gpu is not self._gpu:
            raise self._gpu.create_lost_error()
        return buffer

    def upload(self, array: Array) -> None:
        with self._gpu as gpu:
            gpu.write(self.get_buffer(gpu), array)
            gpu.submit(gpu.device.create_command_encoder())  # wgpu stages writes until a submit

    def download(self) -> Array:
        with self._gpu as gpu:
            readback = Readback(gpu, [(self.get_buffer(gpu), *self._dtype_and_shape)])
            return readback.submit(gpu.device.create_command_encoder())[0]

    def release(self) -> None:
        self._buffer = None
