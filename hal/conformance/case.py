"""A conformance case: an id, and a model with inputs that is built on demand."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

import onnx
import onnx.printer

from hal.compare import Tolerance
from hal.errors import format_names
from hal.ops.kernels import Evaluator

Feed = dict[str, Any]
"""The inputs of one run, by name."""
RunOutputs = list[list[Any]]
"""The outputs of each run, in the model's order."""

_MAX_PRINTED_NODES = 6
_MAX_PRINTED_NODE_LENGTH = 300


@dataclass
class CaseData:
    """A model, the inputs of each run, and the source of the expected outputs."""

    model: onnx.ModelProto
    feeds: list[Feed]
    onnx_outputs: RunOutputs | None = None
    """The expected outputs that onnx publishes, for one of its node tests."""
    tolerance: Tolerance | None = None
    """With `onnx_outputs`, onnx's tolerance. Otherwise, it overrides the operators' tolerance."""
    expected_outputs: RunOutputs | None = None
    """The expected outputs, if the case computes them from its own formula."""

    def compute_expected(self) -> RunOutputs:
        """Return the stored expected outputs or, if there are none, those of the numpy kernels."""
        outputs = self.onnx_outputs or self.expected_outputs
        return outputs or list(map(Evaluator(self.model).compute, self.feeds))

    def __str__(self) -> str:
        """Return a line with the opset and operands, and one for each of the first nodes."""
        graph = self.model.graph
        operands = [f"{value.name} {_format_type(value.type)}" for value in graph.input]
        operands += (f"{tensor.name} constant {list(tensor.dims)}" for tensor in graph.initializer)
        lines = [f"opset {self.model.opset_import[0].version}: {format_names(operands)}"]
        for node in graph.node[:_MAX_PRINTED_NODES]:
            lines.append(" ".join(onnx.printer.to_text(node).split())[:_MAX_PRINTED_NODE_LENGTH])
        return "\n".join(lines + ["..."] * (len(graph.node) > _MAX_PRINTED_NODES))


@dataclass(frozen=True)
class Case:
    """One entry of the kit. Its `id` is GROUP/SUBJECT/..., such as op/Conv/float32/7."""

    id: str
    build: Callable[[], CaseData]
    operator: str = ""
    """Its row in the support table. A case with several operators has none."""
    dtype: str = ""
    """Its column in the support table."""


def _format_type(type_proto: onnx.TypeProto) -> str:
    tensor_type = type_proto.tensor_type
    sizes = ", ".join(dim.dim_param or str(dim.dim_value) for dim in tensor_type.shape.dim)
    name = onnx.TensorProto.DataType.Name(tensor_type.elem_type).lower()
    return f"{name}[{sizes}]" if tensor_type.elem_type else "not a tensor"


def matches_pattern(case_id: str, patterns: Iterable[str]) -> bool:
    """Return whether one of the glob `patterns` matches consecutive whole parts of `case_id`."""
    return any(fnmatchcase(f"/{case_id}/", f"*/{pattern.strip('/')}/*") for pattern in patterns)
