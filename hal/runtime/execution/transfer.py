"""Copies of values between the host and device memory."""

from collections.abc import Sequence
from typing import Any

from hal.descriptors import TensorDesc
from hal.errors import BackendError, DeviceLostError, HalError
from hal.plugin.backend import Backend
from hal.plugin.executor import RunContext


class DeviceTransfer:
    """Uploads one value to the memory of `backend`, or downloads it to the host."""

    is_lost = False
    """Whether a copy has raised `DeviceLostError`."""

    def __init__(self, desc: TensorDesc, backend: Backend, *, is_upload: bool) -> None:
        self.desc = desc
        self.backend = backend
        self.is_upload = is_upload

    def run(self, inputs: Sequence[Any], context: RunContext | None = None) -> Sequence[Any]:
        """Copy the one value in `inputs`, and return a list of the copy."""
        (value,) = inputs
        try:
            if not self.is_upload:
                return [value.numpy()]
            actual = {"shape": value.shape, "dtype": value.dtype, "ranges": {}}
            tensor = self.backend.create_tensor(self.desc.model_copy(update=actual))
            tensor.upload(value)
            return [tensor]
        except HalError as error:
            self.is_lost |= isinstance(error, DeviceLostError)
            raise
        except Exception as error:
            target = repr(self.backend.name) if self.is_upload else "the host"
            raise BackendError(f"copying {self.desc.name!r} to {target} failed: {error}") from error
