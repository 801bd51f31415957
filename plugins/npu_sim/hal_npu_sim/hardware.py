"""The simulated hardware: its sizes, speeds and energy constants."""

import math
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field


def _reject_bool(value: Any) -> Any:
    if isinstance(value, bool):  # pydantic would read true as 1
        raise ValueError("the value must be a number, not a boolean")
    return value


Count = Annotated[int, BeforeValidator(_reject_bool)]
NonNegativeNumber = Annotated[float, Field(ge=0, le=1e6), BeforeValidator(_reject_bool)]
PositiveNumber = Annotated[NonNegativeNumber, Field(ge=1e-6)]


class Settings(BaseModel):
    """An immutable settings model that rejects unknown fields."""

    model_config = ConfigDict(frozen=True, extra="forbid")


class PowerMode(Settings):
    """An operating point, as factors on the nominal clock and supply voltage."""

    clock: PositiveNumber
    voltage: PositiveNumber


class Hardware(Settings):
    """A systolic array, a vector unit with a lane for each column, SRAM, and DMA to DRAM."""

    rows: Count = Field(default=16, ge=1, le=1024)
    cols: Count = Field(default=16, ge=1, le=1024)
    dataflow: Literal["output-stationary", "weight-stationary"] = "output-stationary"
    sram_kib: Count = Field(default=512, ge=1, le=1 << 20)
    clock_mhz: PositiveNumber = 500.0
    dram_gb_per_s: PositiveNumber = 4.0
    dram_burst_bytes: Count = Field(default=16, ge=1, le=4096)
    dma_setup_cycles: Count = Field(default=32, ge=0, le=1 << 20)
    # The defaults for energy are Horowitz's for 45 nm (ISSCC 2014).
    mac_pj: NonNegativeNumber = 0.3
    """The energy of one int8 multiplication and one int32 addition."""
    sram_pj_per_byte: NonNegativeNumber | None = None
    """The default depends on `sram_kib`: 10 pJ per 64 bits at 8 KiB, and 100 pJ at 1 MiB."""
    dram_pj_per_byte: NonNegativeNumber = 244.0
    static_mw: NonNegativeNumber = 0.0
    low_power: PowerMode = PowerMode(clock=0.5, voltage=0.8)
    high_performance: PowerMode = PowerMode(clock=1.5, voltage=1.2)

    @property
    def sram_bytes(self) -> int:
        return self.sram_kib << 10

    @property
    def dram_bytes_per_cycle(self) -> float:
        return self.dram_gb_per_s * 1e3 / self.clock_mhz

    def apply_power_mode(self, power: str) -> "Hardware":
        """Return the hardware at the clock and voltage that the `power` option selects.

        Switching energy scales with the square of the voltage. DRAM has its own clock and supply.
        """
        modes = {"low-power": self.low_power, "high-performance": self.high_performance}
        mode = modes.get(power, PowerMode(clock=1, voltage=1))
        sram_energy = self.sram_pj_per_byte
        if sram_energy is None:
            sram_energy = 10 / 8 * 10 ** math.log(self.sram_kib / 8, 1024 / 8)
        return Hardware.model_construct(
            None,
            **{name: getattr(self, name) for name in Hardware.model_fields}
            | {
                "clock_mhz": self.clock_mhz * mode.clock,
                "mac_pj": self.mac_pj * mode.voltage**2,
                "sram_pj_per_byte": sram_energy * mode.voltage**2,
                "static_mw": self.static_mw * mode.voltage,
            },
        )

    def __str__(self) -> str:
        return (
            f"{self.rows}x{self.cols} {self.dataflow}, {self.sram_kib} KiB SRAM, "
            f"{self.clock_mhz:g} MHz, DRAM at {self.dram_gb_per_s:g} GB/s"
        )


PRESETS: dict[str, dict[str, Any]] = {
    "default": {},
    "micro": {"rows": 8, "cols": 8, "sram_kib": 64, "clock_mhz": 200, "dram_gb_per_s": 0.2},
    "ethos-u55-128": {"rows": 8, "cols": 16, "sram_kib": 2048, "dram_gb_per_s": 0.5},
    "edge": {
        "rows": 64,
        "cols": 64,
        "dataflow": "weight-stationary",
        "sram_kib": 4096,
        "clock_mhz": 1000,
        "dram_gb_per_s": 16,
    },
}
"""The fields of `Hardware` that each preset overrides."""
