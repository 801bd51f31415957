"""Describes a device and its capabilities."""

from typing import Literal, Self

from pydantic import PositiveInt, model_validator

from hal.descriptors import DType, FrozenModel
from hal.errors import HalError
from hal.options import Power

DeviceType = Literal["cpu", "gpu", "npu", "other"]


class NoDeviceError(HalError):
    """Raise this from `hal_devices` with the reason why there is no device, and what to install."""


class Capabilities(FrozenModel):
    """Constraints on every operator. The core enforces them before it queries the backend.

    With the defaults, an operator's `type` has one meaning: ONNX's, as of opset 21.
    """

    dtypes: tuple[DType, ...] | None = None
    """The types that computed values may have (constants may have any). None: any."""
    opsets: tuple[PositiveInt, PositiveInt] | None = (21, 21)
    """The minimum and maximum ONNX opset. The core converts graphs into this range. None: any."""
    domains: tuple[str, ...] | None = ()
    """Other domains whose operators it receives even if ONNX has the same name. None: any."""
    quantized: bool = False
    """If true, it receives each quantized group as one operator; otherwise as separate nodes."""
    dynamic_shapes: bool = True
    """If false, the core compiles once for each input shape, and all shapes are known."""
    symbolic_shapes: bool = False
    """If true, each size is an integer or an expression over the dimensions of the model's inputs.

    The core compiles for each input shape only where that fails. `dynamic_shapes` must be false.
    """
    device_memory: bool = False
    """If true, executors take and return the plugin's `Tensor`s instead of arrays."""
    fp16: bool = False
    """Whether `allow_fp16` can make float32 models faster."""
    power_modes: tuple[Power, ...] = ("default",)
    priority: bool = False
    """Whether the driver itself orders work by the `priority` option."""
    max_tensor_bytes: PositiveInt | None = None
    max_rank: PositiveInt | None = None

    @model_validator(mode="after")
    def _validate_fields(self) -> Self:
        if self.opsets and self.opsets[0] > self.opsets[1]:
            raise ValueError(f"opsets is (minimum, maximum), not {self.opsets}")
        if self.symbolic_shapes and self.dynamic_shapes:
            raise ValueError("symbolic_shapes=True requires dynamic_shapes=False")
        return self


class Device(FrozenModel):
    """A device, as `hal_devices` lists it. Compiled artifacts are reused only on an equal one."""

    name: str
    vendor: str = ""
    version: str = ""
    """The version of the driver or engine."""
    type: DeviceType = "other"
    simulated: bool = False
    """A simulator, or a GPU emulated on the CPU. Automatic selection excludes it."""
    integrated: bool = False
    """Shares the host's memory and power budget. `power="low-power"` prefers it."""
    capabilities: Capabilities = Capabilities()
    details: dict[str, str] = {}
    """Other properties that identify the device or affect artifacts: features, limits."""

    def __hash__(self) -> int:
        return hash((self.name, self.vendor, self.version))
