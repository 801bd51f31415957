"""An extension plugin: it has no device, and adds com.example.Snake to other backends.

Snake(x) = x + sin(alpha x)^2 / alpha is the activation of audio vocoders.
"""

from __future__ import annotations

import threading
from typing import TYPE_CHECKING, Any, Literal

from pydantic import BaseModel, PositiveFloat

from hal.plugin import CompileContext, RunContext, hookimpl

if TYPE_CHECKING:  # importing these would import onnx, which a warm start otherwise skips
    from hal.plugin import Graph, Mapper, Op

HAL_API = 1


class Hints(BaseModel):
    """The schema of `hints={"snake": {...}}`."""

    form: Literal["sine", "cosine"] = "sine"
    """At compile time: whether the backend computes Snake with Sin or with Cos."""
    keep_float32: bool = True
    """At compile time: disable `allow_fp16` for partitions with Snake, which needs float32."""
    budget_seconds: PositiveFloat | None = None
    """At run time: cancel the run if a partition takes longer."""


hints_model = Hints


def _is_snake(op: Op) -> bool:
    return (op.domain, op.type) == ("com.example", "Snake")


@hookimpl
def hal_validate_node(op: Op) -> bool | str | None:
    if not _is_snake(op):
        return None
    return True if op.attrs.get("alpha", 1.0) else "Snake divides by alpha, which is 0"


@hookimpl
def hal_map_node(op: Op, mapper: Mapper) -> Any:
    if not _is_snake(op):
        return None
    x, alpha = op.inputs[0], op.attrs.get("alpha", 1.0)

    def create_scalar(value: float) -> Any:
        return mapper.constant(value, "float32" if op.quantized else x.dtype)

    if mapper.hints.form == "sine":
        sine = mapper.add("Sin", mapper.add("Mul", x, create_scalar(alpha)))
        periodic_term = mapper.add("Mul", mapper.add("Mul", sine, sine), create_scalar(1 / alpha))
    else:
        cosine = mapper.add("Cos", mapper.add("Mul", x, create_scalar(2 * alpha)))
        periodic_term = mapper.add(
            "Mul", mapper.add("Sub", create_scalar(1), cosine), create_scalar(0.5 / alpha)
        )
    return mapper.add("Add", x, periodic_term)


@hookimpl
def hal_configure_compilation(graph: Graph, context: CompileContext, hints: Hints) -> None:
    must_keep_float32 = context.options.allow_fp16 and hints.keep_float32
    if must_keep_float32 and any(op.source == "com.example.Snake" for op in graph.ops):
        context.options = context.options.model_copy(update={"allow_fp16": False})
        context.notes.append("the plugin snake keeps a partition in float32")


@hookimpl
def hal_configure_execution(context: RunContext, hints: Hints) -> None:
    if hints.budget_seconds:
        timer = threading.Timer(hints.budget_seconds, context.cancel)  # harmless after the run
        timer.daemon = True
        timer.start()
