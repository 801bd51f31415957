"""The hints that the `cpu` backend accepts."""

from pydantic import BaseModel, ConfigDict


class Hints(BaseModel):
    """For `hal.compile(..., hints={"cpu": {...}})`."""

    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)

    optimize: bool = True
    """False disables ONNX Runtime's graph optimizers. The plugin's own passes still run."""
