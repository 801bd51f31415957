"""Convolutions and matrix products, in float, quantized or hybrid arithmetic."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from onnx_ir import Value

from hal.descriptors import is_float
from hal.errors import DeclineError
from hal.formats.tflite.context import (
    OperatorContext,
    add_plan_note,
    register_converter,
    widen_floats,
)
from hal.formats.tflite.emitter import count_elements, get_dtype
from hal.formats.tflite.hybrid import dequantize_weights, emit_dynamic_quantization
from hal.formats.tflite.ops.windows import (
    DILATIONS,
    SAME_PADDING,
    STRIDES,
    read_spatial_option,
    read_window_attributes,
)
from hal.formats.tflite.records import Quantization
from hal.formats.tflite.tensors import Tensor, emit_dequantize
from hal.ops.window import read_window_axes

_WEIGHT_PERMS = {
    "CONV_2D": (0, 3, 1, 2),
    "DEPTHWISE_CONV_2D": (3, 0, 1, 2),
    "CONV_3D": (4, 3, 0, 1, 2),
    "TRANSPOSE_CONV": (3, 0, 1, 2),
    "Convolution2DTransposeBias": (3, 0, 1, 2),
    "CONV_3D_TRANSPOSE": (4, 3, 0, 1, 2),
}
"""The permutation from each operator's weight layout to ONNX's."""


class _LinearLayer:
    """The input, weights and optional bias of an operator, selected by their input indices."""

    def __init__(self, op: OperatorContext, x: int = 0, weights: int = 1, bias: int = 2) -> None:
        self.x, self.weights, self.bias = op[x], op[weights], op.get_optional(bias)
        self.op = replace(op, inputs=[self.x, self.weights, self.bias])
        """`op`, with these three tensors as inputs 0, 1 and 2."""
        weights_quant = self.weights.quant or self.weights.info.block_quant
        self.is_hybrid = is_float(get_dtype(self.x.native_value)) and weights_quant is not None
        """Whether the weights are quantized and the input is float."""

    def prepare_input(self, value: Value, asymmetric: bool, axes: Sequence[int]) -> Value:
        """Return the input `value` as floats. A hybrid layer quantizes it over `axes` first."""
        emit = self.op.emit
        value = widen_floats(emit, value)
        if self.is_hybrid:
            return emit_dynamic_quantization(emit, value, asymmetric, axes)
        return emit_dequantize(emit, value, self.x.quant) if self.x.quant else value

    def prepare_weights(self, perm: Sequence[int]) -> Value:
        """Return the weights as floats, transposed by `perm`."""
        emit, quant = self.op.emit, self.weights.quant
        if self.weights.rank != len(perm):
            raise ValueError(f"its weights have rank {self.weights.rank}, expected {len(perm)}")
        is_int8_matrix = get_dtype(self.weights.native_value) == np.int8 and len(perm) == 2
        if quant is None or (self.is_hybrid and (quant.zero_points.any() or not is_int8_matrix)):
            return emit.transpose(self.op.get_float32(1), perm, auxiliary=True)
        if quant.axis is not None:
            quant = replace(quant, axis=list(perm).index(quant.axis))
        integers = emit.transpose(self.op.get_raw(1), perm, auxiliary=True)
        if self.is_hybrid:
            scales = quant.scales.reshape((-1, 1) if quant.axis == 0 else -1)
            return dequantize_weights(emit, integers, scales)
        return emit_dequantize(emit, integers, quant)

    def prepare_bias(self) -> Value | None:
        """Return the bias as floats. As in LiteRT, its scale is input scale * weight scale."""
        if self.bias is None or 0 in self.bias.shape:
            return None
        emit = self.op.emit
        bias = emit.reshape(self.op.get_raw(2), [-1])
        if not (self.x.quant and self.weights.quant) or is_float(get_dtype(bias)):
            return emit.reshape(self.op.get_float32(2), [-1])
        scales = self.x.quant.scales * self.weights.quant.scales
        if get_dtype(bias) == np.int64:
            return emit("Mul", emit.cast(bias, np.float32), scales)
        zero_points, axis = np.zeros(scales.shape, np.int32), None if scales.size == 1 else 0
        return emit_dequantize(emit, bias, Quantization(scales, zero_points, axis))

    def finish_output(self, result: Value) -> Value:
        """Apply the fused activation to `result`, and add the plan note for an int64 bias."""
        if self.bias is not None and get_dtype(self.bias.native_value) == np.int64:
            add_plan_note(result, "its 64-bit bias is emulated in float")
        return self.op.apply_fused_activation(result)


def _get_onnx_weight_shape(weights: Tensor, perm: Sequence[int]) -> list[int]:
    """Return the static shape of `weights` after transposition by `perm`."""
    sizes = [size for size in weights.shape if size is not None]
    if weights.rank != len(perm) or 0 in sizes:
        raise ValueError(
            f"weights of shape {list(weights.shape)} must be nonempty and {len(perm)}-D"
        )
    if len(sizes) < len(perm):
        raise DeclineError("its weights must have a static shape")
    return [sizes[axis] for axis in perm]


@register_converter("CONV_2D", "DEPTHWISE_CONV_2D", "CONV_3D")
def _convert_conv(op: OperatorContext) -> None:
    layer, perm = _LinearLayer(op), _WEIGHT_PERMS[op.type]
    filter_count, group_size, *kernel_shape = _get_onnx_weight_shape(layer.weights, perm)
    channels = layer.x.shape[-1] or (layer.x.info.shape or (group_size,))[-1]
    group, quant = channels // group_size, layer.weights.quant
    if channels < group_size or channels % group_size or filter_count % group:
        shape = list(layer.weights.shape)
        raise ValueError(f"weights of shape {shape} do not match {channels} input channels")
    is_per_channel = quant is not None and bool((quant.scales != quant.scales[0]).any())
    attrs = read_window_attributes(op, layer.x, kernel_shape, has_dilations=True)
    asymmetric = is_per_channel or group > 1 or op.type == "DEPTHWISE_CONV_2D"
    x = layer.prepare_input(op.get_raw(0, nchw=True), asymmetric, range(1, len(perm)))
    weights, bias = layer.prepare_weights(perm), layer.prepare_bias()
    result = op.emit("Conv", x, weights, bias, group=group, **attrs)
    op.set_output(layer.finish_output(result), nchw=True)


@register_converter("TRANSPOSE_CONV", "CONV_3D_TRANSPOSE")
def _convert_transposed_conv(op: OperatorContext) -> None:
    axis_count = len(_WEIGHT_PERMS[op.type]) - 2
    output_sizes = op.emit.slice_axis(op.get_int64(0), 0, 1, 1 + axis_count)
    strides = read_spatial_option(op, STRIDES, axis_count)
    dilations = read_spatial_option(op, DILATIONS, axis_count) if axis_count == 3 else [1, 1]
    layer, is_same = _LinearLayer(op, x=2, bias=3), op.options["padding"] == SAME_PADDING
    op.set_output(
        _emit_transposed_conv(layer, strides, dilations, output_sizes, is_same), nchw=True
    )


@register_converter("Convolution2DTransposeBias")
def _convert_mediapipe_transposed_conv(op: OperatorContext) -> None:
    """Its options are a C struct of padding (1 for SAME, 2 for VALID), stride_w and stride_h."""
    emit, options = op.emit, op.operator.custom_options
    if len(options) < 12:
        raise ValueError(f"its custom options have {len(options)} bytes, expected at least 12")
    padding, stride_w, stride_h = struct.unpack_from("<3i", options)
    strides, is_same = [stride_h, stride_w], padding == 1
    if min(strides) < 1:
        raise ValueError(f"its strides must be positive, but are {strides}")
    kernel_shape = _get_onnx_weight_shape(op[1], _WEIGHT_PERMS[op.type])[2:]
    output_sizes = emit("Mul", emit.get_dims(op.get_raw(0, nchw=True), 2), strides)
    if not is_same:
        output_sizes = emit("Add", emit("Sub", output_sizes, strides), kernel_shape)
    result = _emit_transposed_conv(_LinearLayer(op), strides, [1, 1], output_sizes, is_same)
    op.set_output(result, nchw=True)


def _emit_transposed_conv(
    layer: _LinearLayer,
    strides: list[int],
    dilations: list[int],
    output_sizes: Value,
    is_same: bool,
) -> Value:
    """Emit a ConvTranspose whose output is cropped by the padding of the forward convolution.

    `output_sizes` may be dynamic, so the padding is computed in the graph and folded if constant.
    """
    emit, perm = layer.op.emit, _WEIGHT_PERMS[layer.op.type]
    kernel_shape = _get_onnx_weight_shape(layer.weights, perm)[2:]
    if layer.x.rank != len(perm):
        raise ValueError(f"its input has rank {layer.x.rank}, expected {len(perm)}")
    geometry = {"kernel_shape": kernel_shape, "strides": strides, "dilations": dilations}
    extents = [axis.extent for axis in read_window_axes(geometry)]
    x = layer.prepare_input(
        layer.x.get_value(emit, nchw=True), asymmetric=True, axes=range(1, len(perm))
    )
    last_window = emit("Div", emit("Sub", output_sizes, 1 if is_same else extents), strides)
    padding = emit("Sub", emit("Add", emit("Mul", last_window, strides), extents), output_sizes)
    pad_begin = emit("Div", emit("Max", padding, 0), 2)
    full_sizes = emit("Add", emit("Mul", emit("Sub", emit.get_dims(x, 2), 1), strides), extents)
    pad_end = emit("Sub", full_sizes, emit("Add", pad_begin, output_sizes))
    attrs: dict[str, Any] = {"output_padding": [stride - 1 for stride in strides]}
    if pad_end.const_value is not None and pad_begin.const_value is not None:
        ends = pad_end.const_value.numpy()
        attrs["pads"] = [*pad_begin.const_value.numpy().tolist(), *np.maximum(ends, 0).tolist()]
        attrs["output_padding"] = np.maximum(-ends, 0).tolist()
        if (-ends >= strides).any():
            raise DeclineError("its output shape is too large for its input shape and strides")
    weights, bias = layer.prepare_weights(perm), layer.prepare_bias()
    attrs |= geometry
    result = emit("ConvTranspose", x, weights, bias, **attrs)
    if "pads" not in attrs:
        slice_ends = emit("Add", pad_begin, output_sizes)
        result = emit("Slice", result, pad_begin, slice_ends, range(2, len(perm)))
    return layer.finish_output(result)


@register_converter("FULLY_CONNECTED")
def _convert_fully_connected(op: OperatorContext) -> None:
    emit, layer = op.emit, _LinearLayer(op)
    if op.options["weights_format"]:
        raise DeclineError("the shuffled weights_format is not supported")
    if op.options["quant_spec"]:
        raise DeclineError("the option quant_spec is not supported")
    if layer.weights.rank != 2:
        raise ValueError(f"its weights have rank {layer.weights.rank}, expected 2")
    weights, x = op.get_raw(1), layer.x.get_row_major_value(emit)
    input_size, element_count = emit.get_dims(weights, 1), count_elements(x)
    row_count = -1 if element_count is None else emit("Div", [element_count], input_size)
    rows = emit.reshape(x, emit.make_vector(row_count, input_size))
    asymmetric = op.options["asymmetric_quantize_inputs"] or layer.weights.info.block_quant
    rows = layer.prepare_input(rows, bool(asymmetric), [1])
    result = emit("Gemm", rows, layer.prepare_weights((0, 1)), layer.prepare_bias(), transB=1)
    result = layer.finish_output(result)
    if not op.options["keep_num_dims"] or layer.x.rank == 2:
        op.set_output(result)
        return
    # Quantize before the Reshape, so that the Gemm stays one quantized group.
    matrix_op = replace(op, outputs=[replace(op.outputs[0], shape_signature=())], results={})
    matrix_op.set_output(result)
    batch_shape = layer.x.shape[:-1]
    batch_dims: list[Value | int] = [-1 if size is None else size for size in batch_shape]
    if batch_shape.count(None) > 1:
        batch_dims = [emit.get_dims(op.get_raw(0), 0, -1)]
    output_shape = emit.make_vector(*batch_dims, emit.get_dims(weights, 0, 1))
    op.set_output(emit.reshape(matrix_op.results[0].native_value, output_shape))


@register_converter("BATCH_MATMUL")
def _convert_batch_matmul(op: OperatorContext) -> None:
    def get_perm(index: int, adjoint_option: str) -> list[int]:
        axes = list(range(op[index].rank))
        return [*axes[:-2], *axes[:-3:-1]] if op.options[adjoint_option] else axes

    emit, layer = op.emit, _LinearLayer(op)
    x = emit.transpose(op.get_raw(0), get_perm(0, "adj_x"), auxiliary=True)
    if op.outputs[0].dtype == np.int32:  # LiteRT multiplies the stored integers and ignores scales.
        y = emit.transpose(op.get_raw(1), get_perm(1, "adj_y"), auxiliary=True)
        op.set_output(emit("MatMul", emit.cast(x, np.int32), emit.cast(y, np.int32)))
        return
    x = layer.prepare_input(x, op.options["asymmetric_quantize_inputs"], [-1])
    op.set_output(emit("MatMul", x, layer.prepare_weights(get_perm(1, "adj_y"))))
