"""The backend of one adapter, and its hints."""

from __future__ import annotations

from typing import TYPE_CHECKING

from hal.plugin import Backend, Device, Status, create_fork_safe_lock
from hal_gpu.hints import GpuHints
from hal_gpu.runtime import adapters
from hal_gpu.target import Target

if TYPE_CHECKING:
    from hal.plugin import Op
    from hal_gpu.runtime.gpu import Gpu


class GpuBackend(Backend):
    name = "gpu"
    keeps_weights_packed = True
    hints_model = GpuHints
    unsaved_hints = ("debug", "dump")

    def __init__(self, device: Device) -> None:
        super().__init__(device)
        self.target = Target.from_device(device)
        self._adapter_key = device  # the key of its adapter, even if `device` is replaced
        self._gpu: Gpu | None = None
        self._lock = create_fork_safe_lock()

    @property
    def status(self) -> Status:
        if adapters.is_forked() and not self.offline_reason:
            self.offline_reason = adapters.FORK_ERROR_MESSAGE
        return super().status

    def check(self, op: Op) -> str | None:
        from hal.codegen.lowering import get_unsupported_reason
        from hal_gpu.compiler.legalization import create_codegen_target

        return get_unsupported_reason(op, create_codegen_target(self.target))

    def open(self) -> Gpu:
        """Return the device that all models and tensors share. A lost device is reopened."""
        from hal_gpu.runtime.gpu import Gpu

        adapters.check_not_forked()
        with self._lock:
            if self._gpu is None or self._gpu.lost:
                self._gpu = Gpu(adapters.get_adapters()[self._adapter_key], self.target)
            return self._gpu
