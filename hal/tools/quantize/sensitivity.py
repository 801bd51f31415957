"""Measures the output error that results from quantizing each layer alone.

Each quantization point is wrapped in an If node, so that one compilation covers all layers.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from hal.graph.builder import GraphBuilder
from hal.graph.traversal import get_name
from hal.tools.progress import track_progress
from hal.tools.quantize.layers import get_fused_activation
from hal.tools.quantize.measurement import compile_for_cpu, measure_errors
from hal.tools.quantize.per_row import PerRowQuantizer
from hal.tools.quantize.qdq import QdqModel
from hal.tools.quantize.report import Sensitivity
from hal.tools.quantize.samples import Feed

_FLAGS_INPUT = "hal::quantization_flags"
"""A boolean vector input, with one element for each quantization point that can be enabled."""


def measure_sensitivities(
    qdq_model: QdqModel,
    static_nodes: Sequence[ir.Node],
    per_row: PerRowQuantizer,
    feeds: Sequence[Feed],
) -> list[Sensitivity]:
    """Return the sensitivity of `static_nodes` and the layers of `per_row`, largest first."""
    model = qdq_model.build_variant(static_nodes)
    flags = ir.val(_FLAGS_INPUT, ir.DataType.BOOL, [None])
    model.graph.inputs.append(flags)
    flag_indices: dict[ir.Value | None, int] = {}  # QDQ pairs with the same scale share a flag
    flags_by_node: dict[str, set[int]] = defaultdict(set)
    dequantize_nodes = qdq_model.find_dequantize_nodes(model)
    per_row_nodes = per_row.find_layers(model.graph)
    for node, float_value in dequantize_nodes:
        index = flag_indices.setdefault(node.inputs[1], len(flag_indices))
        for neighbor in filter(None, (float_value.producer(), *node.successors())):
            if neighbor not in per_row_nodes:
                flags_by_node[get_name(neighbor)].add(index)
    for node, float_value in dequantize_nodes:
        branches = map(_create_branch, (_copy_node(node), ir.node("Identity", [float_value])))
        _convert_to_if(node, flags, flag_indices[node.inputs[1]], *branches)

    # A layer is its name, its type, and its last node, which is its fused activation if it has one.
    fused = {n: last for n in static_nodes if (last := get_fused_activation(n)) in static_nodes}
    layers = [
        (get_name(n), n.op_type, fused.get(n) or n) for n in static_nodes if n not in fused.values()
    ]
    for node in per_row_nodes:
        layers.append((get_name(node), node.op_type, node))
        index = flag_indices.setdefault(node.outputs[0], len(flag_indices))
        flags_by_node[get_name(node)].add(index)
        integer_branch = _create_branch()
        per_row.select_layers({get_name(node)}).add_integer_form(node, {}, integer_branch)
        _convert_to_if(node, flags, index, integer_branch, _create_branch(_copy_node(node)))

    errors: dict[frozenset[int], float] = {}  # data movement nodes can share a set of flags
    sensitivities = []
    with compile_for_cpu(model) as compiled:
        # Take the reference outputs from this graph, with all flags off: in a chaotic model, the
        # float model's different rounding would be counted as error.
        no_flags = {_FLAGS_INPUT: np.zeros(len(flag_indices), bool)}
        runs = [(feed, compiled.run(feed | no_flags)) for feed in feeds]
        for name, op_type, last_node in track_progress(layers, "Measuring layers"):
            enabled = frozenset(flags_by_node[name] | flags_by_node[get_name(last_node)])
            if enabled not in errors:
                inputs = {_FLAGS_INPUT: np.isin(np.arange(len(flag_indices)), list(enabled))}
                errors[enabled] = max(o.error for o in measure_errors(compiled, runs, inputs))
            sensitivities.append(Sensitivity(name=name, type=op_type, error=errors[enabled]))
    return sorted(sensitivities, key=lambda layer: -layer.error)


def _copy_node(node: ir.Node) -> ir.Node:
    return ir.node(node.op_type, node.inputs, dict(node.attributes))


def _create_branch(*nodes: ir.Node) -> ir.Graph:
    return ir.Graph([], [], nodes=nodes)


def _convert_to_if(
    node: ir.Node, flags: ir.Value, flag_index: int, then_branch: ir.Graph, else_branch: ir.Graph
) -> None:
    """Convert `node` into an If on `flags[flag_index]`. A branch returns its last node's output."""
    builder = GraphBuilder(node.graph, prefix=f"{node.name}::flag").insert_before(node)
    condition = builder.add("Gather", flags, np.int64(flag_index))
    node.op_type = "If"
    node.attributes.clear()
    node.resize_inputs(1)
    node.replace_input_with(0, condition)
    for name, branch in (("then_branch", then_branch), ("else_branch", else_branch)):
        (output,) = branch[-1].outputs
        output.name, output.dtype = f"{node.name}::{name}", ir.DataType.FLOAT
        branch.name = name
        branch.outputs.append(output)
        node.attributes.add(ir.AttrGraph(name, branch))
