"""Dynamic quantization of dense layers, with a scale for each input row computed at run time.

A transformer's token norms differ by orders of magnitude, so no fixed range fits them all.
These layers lie between float nodes, so their int32 accumulators are not requantized either.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from hal.descriptors import Array
from hal.graph.builder import GraphBuilder
from hal.graph.passes.dead_code_elimination import remove_unused_nodes
from hal.graph.traversal import get_name
from hal.tools.quantize.constants import require_constant_input
from hal.tools.quantize.histogram import STEP_COUNT, ChannelStatistics, Histograms
from hal.tools.quantize.layers import get_operands, get_weight_channel_axis
from hal.tools.quantize.options import QuantizeOptions
from hal.tools.quantize.weights import compute_weight_scales

_REDUCE_AXES_INPUT_OPSET = 18
_MIN_STEPS_PER_SIGN = 4  # on each side of zero, even if all samples have one sign
_MIN_SCALE = 1e-30  # the scale of an all-zero row


class _InputParameters(NamedTuple):
    """The quantization parameters that all layers which read one value share."""

    channel_factors: Array
    """Each input channel is multiplied by its factor, and its weights are divided by it."""
    negative_steps: int
    """The number of quantization steps below zero."""


class _QuantizedLayer(NamedTuple):
    input_parameters: _InputParameters
    weights_name: str
    weights: Array
    weight_scales: Array


class _QuantizedInput(NamedTuple):
    integers: ir.Value
    zero_point: ir.Value
    row_scales: ir.Value


class PerRowQuantizer:
    """Quantizes the dense layers `nodes`. It matches nodes by name, in any clone of their graph."""

    def __init__(
        self, nodes: Sequence[ir.Node], histograms: Histograms, options: QuantizeOptions
    ) -> None:
        self._nodes, self._histograms, self._options = nodes, histograms, options
        self._layers: dict[str, _QuantizedLayer] = {}
        consumers: dict[str, list[ir.Node]] = defaultdict(list)
        for node in nodes:
            consumers[get_name(get_operands(node)[0])].append(node)
        # Inputs that are multiplied by the same weights share parameters, to keep the weights tied.
        inputs_by_weights: dict[object, list[str]] = defaultdict(list)
        for name, layers in consumers.items():
            key = tuple((node.inputs[1], get_weight_channel_axis(node)) for node in layers)
            inputs_by_weights[key].append(name)
        for names in inputs_by_weights.values():
            matrices = list(map(_get_weight_matrix, consumers[names[0]]))
            statistics = [histograms[name].channels[-1] for name in names]
            parameters = _compute_input_parameters(statistics, matrices)
            for matrix, *tied_nodes in zip(matrices, *(consumers[n] for n in names), strict=True):
                weights = np.divide(matrix, parameters.channel_factors[:, None], order="C")
                scales = compute_weight_scales(weights.T, options.weight_bits)
                weights /= scales
                integers = np.rint(weights, out=weights).astype(np.int8)
                weights_name = f"{tied_nodes[0].name}::weights"
                layer = _QuantizedLayer(parameters, weights_name, integers, scales)
                self._layers |= dict.fromkeys(map(get_name, tied_nodes), layer)

    def select_layers(self, names: Collection[str]) -> PerRowQuantizer:
        """Return the quantizer for a model in which only the layers in `names` are quantized.

        Layers that share an input or weights also share channel factors, which depend on the
        weights of all of them. The factors are therefore recomputed for the subset.
        """
        nodes = [node for node in self._nodes if node.name in names]
        if len(nodes) == len(self._nodes):
            return self
        return PerRowQuantizer(nodes, self._histograms, self._options)

    def find_layers(self, graph: ir.Graph) -> list[ir.Node]:
        """Return the nodes of `graph` that this quantizer replaces."""
        return [node for node in graph if node.name in self._layers]

    def rewrite_graph(self, graph: ir.Graph) -> None:
        """Replace each layer in `graph` with its integer form."""
        input_cache: dict[ir.Value, _QuantizedInput] = {}
        for node in self.find_layers(graph):
            result = self.add_integer_form(node, input_cache)
            result.metadata_props.update(node.outputs[0].metadata_props)
            ir.convenience.replace_nodes_and_values(graph, node, [node], [], node.outputs, [result])
        remove_unused_nodes(graph)

    def add_integer_form(
        self,
        node: ir.Node,
        input_cache: dict[ir.Value, _QuantizedInput],
        subgraph: ir.Graph | None = None,
    ) -> ir.Value:
        """Add the integer form of `node` before it, or to `subgraph`, and return its output.

        Calls that share `input_cache` quantize a common input only once.
        """
        parameters, weights_name, weights, weight_scales = self._layers[get_name(node)]
        graph, data = node.graph, get_operands(node)[0]
        assert graph is not None
        builder = GraphBuilder(graph, prefix=f"{node.name}::per_row")
        builder = builder.insert_before(node) if subgraph is None else builder.append_to(subgraph)
        if data not in input_cache:
            opset = graph.opset_imports[""]
            input_cache[data] = self._quantize_input(builder, data, parameters, opset)
        integers, zero_point, row_scales = input_cache[data]
        if weights_name not in graph.initializers:
            builder.constant(weights, name=weights_name)
        inputs = integers, graph.initializers[weights_name], zero_point
        sums = ir.Value(name=builder.create_name())
        builder.add_node("MatMulInteger", inputs, outputs=[sums], name=node.name)
        result = builder.add("Mul", builder.cast(sums, np.float32), weight_scales)
        result = builder.add("Mul", result, row_scales)
        return builder.add("Add", result, node.inputs[2]) if len(node.inputs) > 2 else result

    def _quantize_input(
        self, builder: GraphBuilder, data: ir.Value, parameters: _InputParameters, opset: int
    ) -> _QuantizedInput:
        """Add nodes that quantize each row of `data` with the smallest scale that clips nothing."""
        channel_factors, negative_steps = parameters
        equalized, scale_bounds = builder.add("Mul", data, channel_factors), []
        step_counts = {"ReduceMax": STEP_COUNT - negative_steps, "ReduceMin": -negative_steps}
        for op_type, step_count in step_counts.items():
            if opset >= _REDUCE_AXES_INPUT_OPSET:
                extremum = builder.add(op_type, equalized, [-1])
            else:
                extremum = builder.add(op_type, equalized, axes=[-1])
            scale_bounds.append(builder.add("Mul", extremum, np.float32(1 / step_count)))
        row_scales = builder.add("Max", *scale_bounds, np.float32(_MIN_SCALE))
        scaled = builder.add("Div", equalized, row_scales)
        dtype = self._options.activations
        zero_point = builder.constant(np.iinfo(dtype).min + negative_steps, dtype)
        integers = builder.add("QuantizeLinear", scaled, np.float32(1), zero_point)
        return _QuantizedInput(integers, zero_point, row_scales)


def _get_weight_matrix(node: ir.Node) -> Array:
    """Return a layer's weights with shape [input channels, output channels]."""
    return np.moveaxis(require_constant_input(node, 1), get_weight_channel_axis(node), 1)


def _compute_input_parameters(
    statistics: list[ChannelStatistics], matrices: list[Array]
) -> _InputParameters:
    """Balance each channel's magnitude between the input and the weights, and select a zero point.

    Magnitudes are clamped to at least half of their mean, because a channel that is near zero in
    the samples may not be in other inputs.
    """
    input_rms = np.mean([channels.rms for channels in statistics], 0)
    weight_peaks = np.max([np.maximum(m.max(1), -m.min(1)) / (m.std() or 1) for m in matrices], 0)
    input_rms, weight_peaks = (
        np.maximum(magnitudes / (magnitudes.mean() or 1), 0.5)
        for magnitudes in (input_rms, weight_peaks)
    )
    factors = np.sqrt(weight_peaks / input_rms).astype(np.float32)
    rows = np.concatenate([r for channels in statistics for r in channels.sampled_rows]) * factors
    negative, positive = -rows.min(1, initial=0), rows.max(1, initial=0)
    negative_fraction = np.median(negative / np.maximum(negative + positive, _MIN_SCALE))
    negative_steps = np.clip(
        round(negative_fraction * STEP_COUNT), _MIN_STEPS_PER_SIGN, STEP_COUNT - _MIN_STEPS_PER_SIGN
    )
    return _InputParameters(factors, int(negative_steps))
