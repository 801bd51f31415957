"""Inserts QuantizeLinear and DequantizeLinear (QDQ) nodes with ONNX Runtime's quantizer."""

from __future__ import annotations

import logging
import os
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import onnx_ir as ir

from hal.errors import HalError
from hal.graph.normalization import canonicalize_graph
from hal.graph.passes.dead_code_elimination import remove_unused_nodes
from hal.graph.traversal import get_name
from hal.graph.value_info import is_standard_op
from hal.tools.quantize.bias_scales import adjust_bias_scales
from hal.tools.quantize.constants import add_initializer, require_constant_input, set_constant_input
from hal.tools.quantize.eligibility import compute_activation_ranges
from hal.tools.quantize.histogram import CalibrationMethod, Histograms
from hal.tools.quantize.layers import (
    LINEAR_OPS,
    get_activation_channel_axis,
    get_fused_activation,
    get_operands,
    is_conv_or_gemm,
)
from hal.tools.quantize.options import QuantizeOptions
from hal.tools.quantize.weights import round_weights_and_correct_bias


def import_ort_quantization() -> Any:
    """Import and return `onnxruntime.quantization`, with telemetry disabled."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # read once, at import
    try:
        from onnxruntime import disable_telemetry_events, quantization
    except ImportError as error:
        raise HalError(
            f"quantization requires ONNX Runtime ({error}): run `pip install onnxruntime`, "
            "or install nnhal with its `quantize` extra"
        ) from error
    disable_telemetry_events()  # the variable is ignored on Windows, and after an earlier import
    return quantization


class QdqModel:
    """`model` with all of `nodes` in QDQ form. Variants with fewer nodes are cheap to derive."""

    def __init__(
        self,
        model: ir.Model,
        nodes: Sequence[ir.Node],
        histograms: Histograms,
        options: QuantizeOptions,
        calibration_method: CalibrationMethod,
    ) -> None:
        _duplicate_shared_constants(model.graph, nodes)
        self.calibration_method = calibration_method
        self._float_nodes = {get_name(node): node for node in model.graph}
        self._model = _run_ort_quantizer(model, nodes, histograms, options, calibration_method)
        qdq_nodes = {get_name(node): node for node in self._model.graph}
        for node in nodes:  # remove the QDQ pair between a node and its fused activation
            if (activation := get_fused_activation(node)) in nodes and activation is not None:
                output = qdq_nodes[get_name(node)].outputs[0]
                qdq_nodes[get_name(activation)].replace_input_with(0, output)
        remove_unused_nodes(self._model.graph)

    def build_variant(self, nodes: Collection[ir.Node]) -> ir.Model:
        """Return a new model in which only `nodes` are quantized."""
        quantized_names = set(map(get_name, nodes))
        model = self._model.clone()
        model.producer_name, model.producer_version = "nnhal", None
        for dequantize_node, float_value in self.find_dequantize_nodes(model):
            producer, dequantized = float_value.producer(), dequantize_node.outputs[0]
            if producer is not None and producer.name in quantized_names:
                continue
            for consumer, index in list(dequantized.uses()):
                if consumer.name not in quantized_names:
                    consumer.replace_input_with(index, float_value)
            if dequantized.is_graph_output():
                float_value.name, dequantized.name = dequantized.name, float_value.name
                float_value.metadata_props.update(dequantized.metadata_props)
                model.graph.outputs[list(model.graph.outputs).index(dequantized)] = float_value
        remove_unused_nodes(model.graph)
        return model

    def find_dequantize_nodes(self, variant: ir.Model) -> list[tuple[ir.Node, ir.Value]]:
        """Return each inserted DequantizeLinear of `variant`, with the value that it approximates.

        For a quantized constant, this adds the float constant to `variant` as an initializer.
        """
        pairs = []
        for node in variant.graph:
            if node.name in self._float_nodes or not is_standard_op(node, "DequantizeLinear"):
                continue
            assert node.inputs[0] is not None
            if quantize_node := node.inputs[0].producer():
                float_value = quantize_node.inputs[0]
            else:
                consumer, index = next(iter(node.outputs[0].uses()))
                constant = self._float_nodes[get_name(consumer)].inputs[index]
                float_value = _copy_constant(constant, variant.graph, "::float")
            assert float_value is not None
            pairs.append((node, float_value))
        return pairs


def _copy_constant(constant: ir.Value | None, graph: ir.Graph, suffix: str) -> ir.Value:
    """Return the copy of `constant` in `graph` whose name ends in `suffix`, adding it if absent."""
    assert constant is not None and constant.const_value is not None
    name = f"{constant.name}{suffix}"
    if name not in graph.initializers:
        add_initializer(graph, name, constant.const_value.numpy())
    return graph.initializers[name]


def _duplicate_shared_constants(graph: ir.Graph, nodes: Sequence[ir.Node]) -> None:
    """Copy the shared constants of `nodes`, except between layers that use tied weights alike.

    ONNX Runtime quantizes a constant once for all of its consumers, including float nodes.
    """
    for node in nodes:
        shared = [v for v in get_operands(node) if v.const_value is not None and len(v.uses()) > 1]
        for index, value in enumerate(node.inputs):
            if value in shared:
                key = node.name
                if node.op_type in LINEAR_OPS and index == 1:
                    key = f"{node.op_type}{node.attributes.get_int('transB', 0)}"
                node.replace_input_with(index, _copy_constant(value, graph, f"::{key}.{index}"))
    remove_unused_nodes(graph)


def _run_ort_quantizer(
    model: ir.Model,
    nodes: Sequence[ir.Node],
    histograms: Histograms,
    options: QuantizeOptions,
    calibration_method: CalibrationMethod,
) -> ir.Model:
    if not nodes:
        return model.clone()
    ort = import_ort_quantization()
    quant_types = {"uint8": ort.QuantType.QUInt8, "int8": ort.QuantType.QInt8}
    activation_type = quant_types[options.activations]
    ranges = {
        name: tuple(map(np.float32, bounds))
        for name, bounds in compute_activation_ranges(nodes, histograms, calibration_method).items()
    }
    source = _clone_with_rounded_weights(model, nodes, histograms, options.weight_bits)
    quantized_names = set(map(get_name, nodes))
    float_biases = {
        get_name(node): require_constant_input(node, 2)
        for node in source.graph
        if node.name in quantized_names and node.op_type in LINEAR_OPS and len(node.inputs) > 2
    }
    detached_tensors = _detach_unquantized_initializers(source.graph, quantized_names)
    proto = ir.to_proto(source)
    del source
    ort.quant_utils.add_infer_metadata(proto)  # skips its shape inference, which writes a file
    with _suppress_ort_logging():
        proto = ort.QDQQuantizer(
            proto,
            per_channel=True,
            reduce_range=options.weight_bits == 7,
            weight_qType=ort.QuantType.QInt8,
            activation_qType=activation_type,
            tensors_range=ort.TensorsData(ort.CalibrationMethod.MinMax, ranges),
            nodes_to_quantize={node.name for node in nodes},
            nodes_to_exclude=None,
            op_types_to_quantize={node.op_type for node in nodes},
            extra_options={
                "ForceQuantizeNoInputCheck": True,
                "QDQKeepRemovableActivations": True,
                "QDQDisableWeightAdjustForInt32Bias": True,  # see adjust_bias_scales
                "TensorQuantOverrides": dict(_get_per_tensor_overrides(nodes, activation_type)),
            },
        ).quantize_model()
    result = ir.serde.deserialize_model(proto)
    for value in [value for value in result.graph.inputs if value.name in detached_tensors]:
        result.graph.inputs.remove(value)
        value.const_value = detached_tensors[get_name(value)]
        result.graph.register_initializer(value)
    adjust_bias_scales(result.graph, float_biases)
    result.metadata_props.clear()
    result.metadata_props.update(model.metadata_props)
    canonicalize_graph(result)
    return result


def _clone_with_rounded_weights(
    model: ir.Model, nodes: Sequence[ir.Node], histograms: Histograms, weight_bits: int
) -> ir.Model:
    clone = model.clone()
    cloned_nodes = {node.name: node for node in clone.graph}
    for node in filter(is_conv_or_gemm, nodes):
        input_histogram = histograms[get_name(get_operands(node)[0])]
        input_means = input_histogram.channels[get_activation_channel_axis(node)].means
        weights, bias = round_weights_and_correct_bias(node, input_means, weight_bits)
        # Layers with tied weights round them identically, so the shared value is overwritten.
        value = get_operands(cloned_nodes[node.name])[1]
        value.const_value = ir.Tensor(np.ascontiguousarray(weights), name=value.name)
        set_constant_input(cloned_nodes[node.name], 2, bias)
    remove_unused_nodes(clone.graph)
    return clone


def _detach_unquantized_initializers(
    graph: ir.Graph, quantized_names: Collection[str]
) -> dict[str, Any]:
    """Turn the initializers that no quantized node reads into inputs, and return their tensors.

    ONNX Runtime's quantizer would otherwise copy them.
    """
    tensors = {}
    for name, value in list(graph.initializers.items()):
        if not any(node.name in quantized_names for node in value.consumers()):
            del graph.initializers[name]
            tensors[name], value.const_value = value.const_value, None
            graph.inputs.append(value)
    return tensors


def _get_per_tensor_overrides(
    nodes: Sequence[ir.Node], activation_type: Any
) -> Iterator[tuple[str, Any]]:
    """Yield overrides for weights whose output channels are not on the quantizer's channel axis."""
    for node in nodes:
        left, right = (*node.inputs, None)[:2]
        if node.op_type not in LINEAR_OPS or left is None or right is None:
            continue
        if left.const_value is not None:
            yield get_name(left), [{"quant_type": activation_type, "symmetric": False}]
        elif right.const_value is not None:
            is_grouped = (
                is_standard_op(node, "ConvTranspose") and node.attributes.get_int("group", 1) > 1
            )
            if is_grouped or (is_standard_op(node, "MatMul") and len(right.const_value.shape) != 2):
                yield get_name(right), [{"symmetric": True}]


@contextmanager
def _suppress_ort_logging() -> Iterator[None]:
    """Drop the quantizer's records on the root logger, and keep it from calling `basicConfig`."""
    root_logger, handler = logging.getLogger(), logging.NullHandler()
    ort_directory = os.path.dirname(import_ort_quantization().__file__)

    def is_from_other_package(record: logging.LogRecord) -> bool:
        return not record.pathname.startswith(ort_directory)

    root_logger.addHandler(handler)
    root_logger.addFilter(is_from_other_package)
    try:
        yield
    finally:
        root_logger.removeFilter(is_from_other_package)
        root_logger.removeHandler(handler)
