"""Rewrites a float model into an equivalent one that needs fewer quantization points."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from hal.descriptors import Array
from hal.errors import ModelError
from hal.formats.tflite.hybrid import match_dynamic_quantization
from hal.graph import metadata_keys
from hal.graph.model import Model
from hal.graph.normalization import canonicalize_graph
from hal.graph.opset_conversion import ConversionFailure, convert_to_opset
from hal.graph.passes.constant_folding import fold_constants
from hal.graph.passes.dead_code_elimination import remove_unused_nodes
from hal.graph.shape_inference import infer_shapes
from hal.graph.value_info import get_constant, is_standard_op
from hal.tools.quantize.constants import get_constant_input, set_constant_input
from hal.tools.quantize.layers import get_weight_channel_axis

_MIN_PER_CHANNEL_OPSET = 13


def preprocess_model(model: Model) -> ir.Model:
    """Return a copy of `model` with constants folded, and scales and shifts folded into weights."""
    source = model.read_graph()
    needs_conversion = source.opset_imports[""] < _MIN_PER_CHANNEL_OPSET
    result = (
        convert_to_opset(source, _MIN_PER_CHANNEL_OPSET) if needs_conversion else source.clone()
    )
    if isinstance(result, ConversionFailure):
        raise ModelError(f"{model.name} cannot be quantized: {result.reason}")
    canonicalize_graph(result)
    infer_shapes(result)
    fold_constants(result)
    for rewrite in (
        _remove_no_op,
        _remove_hybrid_rounding,
        _decompose_batch_norm,
        _canonicalize_operands,
        _fold_into_layer,
    ):
        for node in list(result.graph):
            if not node.domain and node.outputs[0].dtype == ir.DataType.FLOAT:
                rewrite(node)
        remove_unused_nodes(result.graph)
    for node in result.graph:  # this key would request TFLite's rounding from a backend
        node.metadata_props.pop(metadata_keys.SOURCE, None)
    canonicalize_graph(result)
    infer_shapes(result)
    return result


def _has_input(node: ir.Node, index: int) -> bool:
    return index < len(node.inputs) and node.inputs[index] is not None


def _remove_no_op(node: ir.Node) -> None:
    is_inference_mode = not _has_input(node, 2) or get_constant_input(node, 2) == np.False_
    if node.op_type == "Identity" or (node.op_type == "Dropout" and is_inference_mode):
        _bypass_node(node, node.inputs[0])


def _remove_hybrid_rounding(node: ir.Node) -> None:
    """Remove the float nodes that round a hybrid TFLite layer's input. QDQ nodes replace them."""
    is_from_tflite = node.metadata_props.get(metadata_keys.SOURCE, "").startswith("tflite.")
    if is_from_tflite and (source := match_dynamic_quantization(node)):
        _bypass_node(node, source)


def _bypass_node(node: ir.Node, replacement: ir.Value | None) -> None:
    """Replace the first output of `node` with `replacement`, preserving graph output names."""
    assert replacement is not None
    output = node.outputs[0]
    if output.is_graph_output():
        if replacement.producer() is None or replacement.is_graph_output():
            return
        replacement.name, output.name = output.name, replacement.name
        replacement.metadata_props.update(output.metadata_props)
    output.replace_all_uses_with(replacement, replace_graph_outputs=True)
    if len(node.outputs) == 1 and node.graph is not None:
        node.graph.remove(node, safe=True)


def _decompose_batch_norm(node: ir.Node) -> None:
    """Rewrite BatchNormalization as a Mul and an Add, which `_fold_into_layer` may then fold."""
    if node.op_type != "BatchNormalization" or len(node.outputs) > 1 or node.graph is None:
        return
    x, (scale, bias, mean, variance) = node.inputs[0], map(get_constant, node.inputs[1:])
    if x is None or x.shape is None or scale is None or bias is None:
        return
    if mean is None or variance is None:
        return
    epsilon = node.attributes.get_float("epsilon", 1e-5)
    scale = scale / np.sqrt(variance.astype(np.float64) + epsilon)
    shape = (-1, *[1] * (len(x.shape) - 2))
    scaled = ir.Value(name=f"{node.name}::scaled", type=x.type, shape=x.shape)
    mul = ir.node("Mul", [x], outputs=[scaled], name=f"{node.name}::scale")
    node.graph.insert_before(node, mul)
    set_constant_input(mul, 1, scale.reshape(shape))
    node.op_type = "Add"
    node.attributes.clear()
    node.resize_inputs(1)
    node.replace_input_with(0, scaled)
    set_constant_input(node, 1, (bias - mean * scale).reshape(shape))


def _canonicalize_operands(node: ir.Node) -> None:
    """Rewrite constant operands into the forms that integer kernels accept."""
    operand = get_constant_input(node, 1)
    # Backends fuse the Gelu pattern only in its original form, with the Div.
    is_in_gelu = any(is_standard_op(consumer, "Erf") for consumer in node.successors())
    if node.op_type == "Div" and operand is not None and operand.all() and not is_in_gelu:
        node.op_type = "Mul"
        set_constant_input(node, 1, 1 / operand)
    elif node.op_type == "Pad" and get_constant_input(node, 2) == np.float32(0):
        node.replace_input_with(2, None)
    elif node.op_type == "Gemm" and operand is not None:
        _fold_gemm_scalars(node, operand)
    elif node.op_type == "MatMul" and operand is not None and operand.ndim == 2:
        shape = node.outputs[0].shape
        if shape is not None and len(shape) == 2:
            node.op_type = "Gemm"  # unlike MatMul, it accepts a bias
    if node.op_type in ("Conv", "Gemm") and operand is not None and not _has_input(node, 2):
        # Bias correction needs a bias to modify.
        set_constant_input(node, 2, np.zeros(operand.shape[get_weight_channel_axis(node)]))
        node.attributes.pop("beta", None)
    while node.inputs and node.inputs[-1] is None:
        node.resize_inputs(len(node.inputs) - 1)


def _fold_gemm_scalars(node: ir.Node, weights: Array) -> None:
    """Fold `alpha` into the weights, and `beta` into a per-channel bias."""
    if (alpha := node.attributes.get_float("alpha", 1.0)) != 1:
        set_constant_input(node, 1, weights * alpha)
        del node.attributes["alpha"]
    channel_count = weights.shape[get_weight_channel_axis(node)]
    bias = _to_channel_vector(get_constant_input(node, 2), 2, channel_count)
    if bias is not None:
        set_constant_input(node, 2, bias * node.attributes.get_float("beta", 1.0))
        node.attributes.pop("beta", None)


def _to_channel_vector(array: Array | None, rank: int, channel_count: int) -> Array | None:
    """Return one value for each channel, or None if `array` varies along another axis.

    `array` broadcasts against a layer output of `rank` dimensions with channels on axis 1.
    """
    if array is None or array.ndim > rank:
        return None
    shape = (1,) * (rank - array.ndim) + array.shape
    return np.resize(array, channel_count) if array.size == shape[1] in (1, channel_count) else None


def _fold_into_layer(node: ir.Node) -> None:
    """Fold a Mul or Add of per-channel constants into the preceding layer."""
    if node.op_type not in ("Mul", "Add"):
        return
    data_index = int(get_constant_input(node, 0) is not None)
    data, operand = node.inputs[data_index], get_constant_input(node, 1 - data_index)
    if data is None or data.is_graph_output() or len(data.uses()) > 1:
        return
    layer = data.producer()
    if layer is None or (weights := get_constant_input(layer, 1)) is None:
        return
    is_ungrouped_transpose = (
        is_standard_op(layer, "ConvTranspose") and layer.attributes.get_int("group", 1) == 1
    )
    if not (
        is_ungrouped_transpose or is_standard_op(layer, "Conv") or is_standard_op(layer, "Gemm")
    ):
        return
    channel_axis = get_weight_channel_axis(layer)
    channel_count = weights.shape[channel_axis]
    bias = get_constant_input(layer, 2) if _has_input(layer, 2) else np.zeros(channel_count)
    operand = _to_channel_vector(operand, weights.ndim, channel_count)
    if operand is None or bias is None or bias.shape != (channel_count,):
        return
    if node.op_type == "Mul":
        other_axes = [axis for axis in range(weights.ndim) if axis != channel_axis]
        set_constant_input(layer, 1, weights * np.expand_dims(operand, other_axes))
    set_constant_input(layer, 2, bias * operand if node.op_type == "Mul" else bias + operand)
    _bypass_node(node, data)
