"""The hints that the gpu backend accepts."""

from pathlib import Path

from pydantic import BaseModel, ConfigDict, field_validator

from hal_gpu.tilings import TILINGS


class GpuHints(BaseModel):
    """`hints={"gpu": {...}}`."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    debug: bool = False
    """Dump the shaders, run one kernel at a time, and stop at the first error or new NaN."""
    dump: Path | None = None
    """The directory to write the shaders to. With `debug` it is gpu_shaders by default."""
    tiling: str | None = None
    """Use this tiling for every MatMul and Conv, and measure nothing."""

    @field_validator("tiling")
    @classmethod
    def _validate_tiling(cls, name: str | None) -> str | None:
        if name is not None and name not in TILINGS:
            raise ValueError(f"the tilings are {', '.join(TILINGS)}")
        return name
