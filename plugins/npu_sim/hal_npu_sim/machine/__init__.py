"""The simulated machine: byte-addressed memories, and a stream's commands bound to them."""

import threading
from collections.abc import Sequence

import numpy as np

from hal import BackendError
from hal.plugin import Array
from hal_npu_sim.commands import Region, Stream
from hal_npu_sim.machine.binding import bind_command

_SRAM_PADDING_BYTES = 64
"""The kernels load full vectors, even where only the first lanes are inside a region."""


class Machine:
    """Runs one stream. Every tile passes through the simulated SRAM at its assigned address."""

    def __init__(self, stream: Stream, weights: Array) -> None:
        sram_bytes = stream.hardware.sram_bytes
        weights.flags.writeable = False
        memories = {
            "sram": np.zeros(sram_bytes + _SRAM_PADDING_BYTES, np.uint8)[:sram_bytes],
            "dram": np.zeros(stream.dram_bytes, np.uint8),
            "weights": weights,
        }

        def create_view(region: Region) -> Array:
            """Return `region` as an array. numpy raises if it extends outside its memory."""
            memory, address, dtype, shape, strides = region
            return np.ndarray(shape, dtype, memories[memory], address, strides)

        self._inputs = list(map(create_view, stream.inputs))
        self._outputs = list(map(create_view, stream.outputs))
        self._steps = [bind_command(command, create_view) for command in stream.commands]

    def run(self, inputs: Sequence[Array], cancelled: threading.Event) -> list[Array]:
        """Run the commands in stream order, which is equivalent to running the two queues."""
        for target, array in zip(self._inputs, inputs, strict=True):
            target[...] = array
        is_cancelled = cancelled.is_set
        for step in self._steps:
            if is_cancelled():
                raise BackendError("the run on npu_sim was cancelled")
            step()
        return [output.copy() for output in self._outputs]

    def close(self) -> None:
        """Free the memories."""
        self._inputs, self._outputs, self._steps = [], [], []
