"""The result of `hal.verify`."""

import shlex
from pathlib import Path
from typing import Any

from hal import text
from hal.compare import Difference
from hal.descriptors import FrozenModel


class Report(FrozenModel):
    """The result of verifying a placement. `str` formats the details and the workarounds."""

    ok: bool
    """Whether the outputs match, or differ only by accumulated rounding error."""
    backends: list[str]
    trusted: list[str]
    """The trusted backends that ran at least one node."""
    outputs: dict[str, Difference]
    first_bad_node: str | None = None
    """The user's name for the first node that is incorrect on correct inputs."""
    bad_op_type: str | None = None
    bad_backend: str | None = None
    problem: str | None = None
    optimizer_fault: bool = False
    """Whether `bad_backend` fails in every run because of how it rewrites the graph."""
    inexact_trusted: bool = False
    """Whether the trusted side lost precision, so that `outputs` is against its float32 result."""
    fp16_overflow: bool = False
    new_nan: bool = False
    exclude: dict[str, list[str]] | None = None
    """The `exclude` option that avoids the bad node."""
    hints: dict[str, Any] | None = None
    """The `hints` option that avoids an optimizer fault, if the backend has one that does."""
    reproducer: Path | None = None
    """A directory with model.onnx, inputs.npz, expected.npz, and this report."""
    notes: list[str] = []

    def __str__(self) -> str:
        rows = [(name, "ok" if d.ok else "differs", d) for name, d in self.outputs.items()]
        sides = f"{', '.join(self.backends)} against {', '.join(self.trusted)}"
        lines = [*(f"Note: {note}" for note in self.notes), *self._format_failure()]
        return "\n".join(
            [
                text.format_table(["output", "result", "error"], rows),
                "",
                f"{'OK' if self.ok else 'WRONG'}: {sides}",
                *map(text.escape_control_characters, lines),
            ]
        )

    def _format_failure(self) -> list[str]:
        if not self.reproducer:
            return []
        backend = str(self.bad_backend)
        node = f"First bad node: {self.first_bad_node} ({self.bad_op_type})"
        subject = (
            node if self.first_bad_node else "Every node is correct alone, but the model fails"
        )
        model_path, inputs_path = self.reproducer / "model.onnx", self.reproducer / "inputs.npz"
        backends = backend if self.first_bad_node else ",".join(self.backends)
        command = ["hal", "verify", model_path, "--input", inputs_path, "--backends", backends]
        lines = [f"{subject} on {backend}: {self.problem}"]
        if self.optimizer_fault:
            lines.append(f"Optimizer fault: {backend} rewrites the graph incorrectly, in every run")
        if self.fp16_overflow:
            lines.append("fp16 overflow: its values exceed 65504, the float16 maximum")
        if self.new_nan:
            lines.append("New NaN: it returns NaN where a number is expected")
        lines.append(f"Reproduce, with your other options: {shlex.join(map(str, command))}")
        if self.hints:
            option = shlex.quote(f"{backend}.optimize=false")
            lines.append(f"Avoid, without its optimizer: hints={self.hints!r}, or --hint {option}")
        if self.exclude:
            option = shlex.quote(f"{backend}={self.first_bad_node}")
            lines.append(
                "Avoid, with a fallback in backends: "
                f"exclude={self.exclude!r}, or --exclude {option}"
            )
        return lines
