"""The quantization report: output errors, layer sensitivities and the nodes left in float."""

from __future__ import annotations

from collections import Counter

from hal import text
from hal.descriptors import FrozenModel
from hal.errors import format_names

_MAX_PRINTED_LAYERS = 5


class OutputError(FrozenModel):
    """The error of one output of the quantized model against the float model, on the samples."""

    name: str
    error: float
    """The L2 norm of the difference divided by that of the float output, over all samples."""
    largest_difference: float
    same_top: float | None = None
    """For a matrix, such as class scores: the fraction of rows whose argmax is unchanged."""


class Sensitivity(FrozenModel):
    """The largest error of any model output when only this layer is quantized."""

    name: str
    type: str
    error: float


class FloatNode(FrozenModel):
    """A node that is not quantized, with the reason."""

    name: str
    type: str
    reason: str


class Report(FrozenModel):
    """The effect of quantization on a model. `str()` formats it as tables."""

    samples: int
    calibration: str
    weight_bits: int
    error: float
    """The largest error of any output. This is the value that `max_error` limits."""
    outputs: tuple[OutputError, ...]
    layers: tuple[Sensitivity, ...]
    """All layers that could be quantized, in order of decreasing sensitivity."""
    quantized_nodes: int
    scaled_by_row: int
    """The number of quantized nodes that compute a scale for each input row at run time."""
    float_nodes: tuple[FloatNode, ...]
    notes: tuple[str, ...] = ()

    def __str__(self) -> str:
        node_count = self.quantized_nodes + len(self.float_nodes)
        summary = (
            f"Quantized {self.quantized_nodes} of {node_count} nodes on {self.samples} samples, "
            f"with {self.weight_bits}-bit weights and {self.calibration} ranges"
        )
        if self.scaled_by_row:
            summary += f"; {self.scaled_by_row} scale each row at run time"
        output_rows = [
            (o.name, f"{o.error:.2%}", f"{o.largest_difference:.3g}", _format_percent(o.same_top))
            for o in self.outputs
        ]
        layer_rows = [(s.name, s.type, f"{s.error:.2%}") for s in self.layers[:_MAX_PRINTED_LAYERS]]
        sections = [
            summary,
            text.format_table(
                ["output", "error", "largest difference", "same top class"], output_rows
            ),
            text.format_table(["most sensitive layer", "type", "error alone"], layer_rows),
        ]
        if self.float_nodes:
            sections.append(
                text.format_table(["left in float", "reason"], self._group_float_nodes())
            )
        return "\n\n".join([*sections, *map(text.escape_control_characters, self.notes)])

    def _group_float_nodes(self) -> list[tuple[str, str]]:
        """Return a table row for each reason: up to three node names, or else counts by type."""
        rows = []
        for reason in dict.fromkeys(node.reason for node in self.float_nodes):
            nodes = [node for node in self.float_nodes if node.reason == reason]
            labels = [node.name for node in nodes]
            if len(nodes) > 3:
                type_counts = Counter(node.type for node in nodes).most_common()
                labels = [f"{count} {op_type}" for op_type, count in type_counts]
            rows.append((format_names(labels, 5), reason))
        return rows


def _format_percent(fraction: float | None) -> str:
    return "" if fraction is None else f"{fraction:.1%}"
