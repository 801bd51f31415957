"""Decides from calibration statistics which nodes stay in float, and the ranges of the others."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable

import numpy as np
import onnx_ir as ir

from hal.graph.traversal import get_dependencies, get_name
from hal.graph.value_info import get_constant, is_standard_op
from hal.tools.quantize.histogram import CalibrationMethod, Histograms
from hal.tools.quantize.layers import (
    ARITHMETIC_OPS,
    LINEAR_OPS,
    get_activations,
    get_operands,
    is_activation_matmul,
    reads_only_from,
)

_ERROR_AMPLIFYING_INPUTS = {
    **dict.fromkeys(("Range", "ConstantOfShape", "CumSum"), slice(None)),
    **dict.fromkeys(("Expand", "Reshape", "Tile"), slice(1, None)),
}
"""By operator, the inputs that determine a tensor size or feed a cumulative sum."""
_MAX_LOGIT_RANGE = 255  # at this range, one quantization step scales a probability by e
_MIN_RELATIVE_MAC_COUNT = 0.2  # relative to the median layer
_MAX_UNDERFLOW_FRACTION = 0.1
_MAX_CONCAT_RANGE_RATIO = 16  # the Concat input with the smallest range keeps 16 steps


def find_ineligible_nodes(nodes: Collection[ir.Node], histograms: Histograms) -> dict[ir.Node, str]:
    """Return the nodes whose calibration data 8 bits cannot represent, each with the reason."""
    upstream_nodes = _find_linear_ops_and_ancestors(nodes)
    reasons = {n: _get_ineligibility_reason(n, histograms, n in upstream_nodes) for n in nodes}
    return {node: reason for node, reason in reasons.items() if reason}


def _get_ineligibility_reason(
    node: ir.Node, histograms: Histograms, reaches_linear_op: bool
) -> str | None:
    constants = (get_constant(value) for value in get_operands(node))
    if not all(np.isfinite(array).all() for array in constants if array is not None):
        return "a constant input is not finite"
    for value in (v for v in get_activations([node]) if v.name in histograms):
        histogram = histograms[get_name(value)]
        if not math.isfinite(histogram.minimum + histogram.maximum):
            return f"{value.name!r} is empty or not finite on the samples"
        if not histogram.range_width and value in node.inputs:
            return f"{value.name!r} is zero in all samples, so its range is unknown"
    if is_activation_matmul(node):
        left_histogram = histograms[get_name(get_operands(node)[0])]
        if left_histogram.underflow_fraction > _MAX_UNDERFLOW_FRACTION:
            return "its input, such as attention weights over a long sequence, would round to zero"
    output = node.outputs[0]
    if (
        node.op_type in ARITHMETIC_OPS
        and any(is_standard_op(consumer, "Softmax") for consumer in output.consumers())
        and histograms[get_name(output)].range_width > _MAX_LOGIT_RANGE
    ):
        return "it masks the input of a Softmax"
    if node.op_type == "Concat" and not reaches_linear_op:
        widths = [histograms[get_name(value)].range_width for value in get_activations([node])]
        if max(widths) > _MAX_CONCAT_RANGE_RATIO * min(widths):
            return f"the ranges of its inputs differ by more than {_MAX_CONCAT_RANGE_RATIO}x"
    return None


def find_unprofitable_nodes(
    static_nodes: Collection[ir.Node], per_row_nodes: Collection[ir.Node], histograms: Histograms
) -> dict[ir.Node, str]:
    """Return the nodes whose quantization error outweighs the time saved, each with the reason."""
    nodes, static_set = [*static_nodes, *per_row_nodes], set(static_nodes)
    mac_counts = {n: count_macs([n], histograms) for n in nodes if n.op_type in LINEAR_OPS}
    min_mac_count = np.median([*mac_counts.values()]) * _MIN_RELATIVE_MAC_COUNT
    reasons = {
        node: "it follows a float node and accounts for few of the multiplications"
        for node, mac_count in mac_counts.items()
        if 0 < mac_count < min_mac_count and not reads_only_from(node, static_set)
    }
    amplified_nodes = _find_error_amplified_nodes(nodes)
    # In an object detector every layer can affect an output size, so limit this rule to a minority.
    if 2 * count_macs(amplified_nodes, histograms) < sum(mac_counts.values()):
        reasons |= dict.fromkeys(amplified_nodes, "its output feeds a size or a cumulative sum")
    return reasons


def _find_error_amplified_nodes(nodes: Collection[ir.Node]) -> set[ir.Node]:
    """Return those of `nodes` whose values determine a tensor size or feed a cumulative sum.

    In speech synthesis, a small error in a duration or a phase shifts all subsequent audio.
    """
    ancestors: set[ir.Node] = set()
    amplified_values: set[ir.Value | None] = set()
    for node in _iterate_graph_in_reverse(nodes):
        amplified_values.update(node.inputs[_ERROR_AMPLIFYING_INPUTS.get(node.op_type, slice(0))])
        if not amplified_values.isdisjoint(node.outputs) and node.op_type not in ("Shape", "Size"):
            ancestors.add(node)
            amplified_values.update(get_dependencies(node))
    return ancestors.intersection(nodes)


def count_macs(nodes: Iterable[ir.Node], histograms: Histograms) -> float:
    """Count the multiply-accumulates with constant weights that `nodes` ran during calibration."""
    total = 0.0
    for node in nodes:
        if node.op_type in LINEAR_OPS and (weights := get_constant(node.inputs[1])) is not None:
            # Each element of `value` corresponds to one slice of the weights.
            value = node.outputs[0] if node.op_type == "Conv" else get_operands(node)[0]
            slice_count = weights.shape[node.attributes.get_int("transB", 0)]
            total += histograms[get_name(value)].element_count * weights.size / max(slice_count, 1)
    return total


def compute_activation_ranges(
    nodes: Collection[ir.Node], histograms: Histograms, method: CalibrationMethod
) -> dict[str, tuple[float, float]]:
    """Return the quantization range of each activation of `nodes`, by name.

    Graph inputs, graph outputs and scores are never clipped, because their extremes determine the
    prediction.
    """
    upstream_nodes = _find_linear_ops_and_ancestors(nodes)
    ranges = {}
    for value in get_activations(nodes):
        name = get_name(value)
        is_intermediate = value.producer() is not None and not value.is_graph_output()
        can_clip = is_intermediate and all(
            node in upstream_nodes and node.op_type != "Softmax" for node in value.consumers()
        )
        ranges[name] = histograms[name].compute_range(method if can_clip else "minmax")
    return ranges


def _iterate_graph_in_reverse(nodes: Iterable[ir.Node]) -> Iterable[ir.Node]:
    """Iterate over all nodes of the graph that contains `nodes`, in reverse topological order."""
    return reversed(next((node.graph for node in nodes if node.graph), ()))


def _find_linear_ops_and_ancestors(nodes: Iterable[ir.Node]) -> set[ir.Node]:
    """Return the `LINEAR_OPS` nodes of the graph that contains `nodes`, and their ancestors."""
    result: set[ir.Node] = set()
    for node in _iterate_graph_in_reverse(nodes):
        if node.op_type in LINEAR_OPS or not result.isdisjoint(node.successors()):
            result.add(node)
    return result
