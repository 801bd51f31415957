"""The options of `hal.quantize`."""

from typing import Annotated, Literal

from pydantic import Field

from hal.registry.discovery import find_backend
from hal.tools.images import ImageOptions
from hal.tools.quantize.histogram import CalibrationMethod


def _get_default_weight_bits() -> Literal[7, 8]:
    """Return 7 on x86 without VNNI, whose fast kernels saturate at 16 bits with 8-bit weights."""
    cpu = find_backend("cpu", "cpu")
    return 7 if cpu and cpu.device.details.get("int8") == "saturates" else 8


class QuantizeOptions(ImageOptions):
    """Options for quantization and for reading image samples. See docs/quantize.md."""

    max_error: Annotated[float, Field(gt=0, lt=1)] | None = None
    keep_float: tuple[str, ...] = ()
    static: bool = False
    calibration: Literal["auto", CalibrationMethod] = "auto"
    activations: Literal["uint8", "int8"] = "uint8"
    weight_bits: Literal[7, 8] = Field(default_factory=_get_default_weight_bits)
