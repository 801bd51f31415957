"""Converts 8-bit tensors to the signedness in which ONNX Runtime's x86 kernels are fast and exact.

Adding 128 to an int8 tensor and to its zero point yields a uint8 tensor of the same real numbers.

- Activations become uint8, the only type that has fast kernels.
- With VNNI, constant weights become int8, which that instruction multiplies.
- Without it, uint8 x int8 kernels add pairs of products in 16 bits, which saturate. Weights
  become uint8 there, unless they are too small to saturate or belong to a depthwise convolution.
"""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np
import onnx_ir as ir

from hal.plugin import Array, get_constant, graph_pass, iter_nodes
from hal_cpu.ort import processor
from hal_cpu.ort.dataflow import PRODUCT_TYPES, get_producer_type
from hal_cpu.ort.graph_editor import GraphEditor
from hal_cpu.ort.optimizers.matching import get_input

_INT8, _UINT8 = ir.DataType.INT8, ir.DataType.UINT8
_DOMAINS = ("", "com.microsoft")
_MAX_SAFE_WEIGHT = 64
"""The sum of two products of 255 and this magnitude fits in 16 bits."""

# For each integer product: the input index of each weight, and that of its zero point.
_WEIGHT_INDICES = {
    "ConvInteger": {1: 3},
    "DynamicQuantizeLSTM": {1: 9, 2: 11},
    "DynamicQuantizeMatMul": {1: 3},
    "MatMulInteger": {1: 3},
    "MatMulIntegerToFloat": {1: 5},
    "QAttention": {1: 7},
    "QGemm": {3: 5},
    "QLinearConv": {3: 5},
    "QLinearMatMul": {3: 5},
}
_QUANTIZED_TYPES = {"QuantizeLinear", "DequantizeLinear", *_WEIGHT_INDICES}
_ALL = slice(None)
_FIRST = slice(1)
# Operators that only move or compare elements, and the indices of their data inputs.
_DATA_INPUTS = {
    "Concat": _ALL,
    "Pad": slice(0, 3, 2),
    **dict.fromkeys(("Expand", "Flatten", "Gather", "GatherND", "Identity", "MaxPool"), _FIRST),
    **dict.fromkeys(("Reshape", "Resize", "Slice", "Split", "Squeeze", "Tile"), _FIRST),
    **dict.fromkeys(("Transpose", "Unsqueeze"), _FIRST),
}
_SCALE_INDICES = {"DynamicQuantizeMatMul": 2, "MatMulIntegerToFloat": 3, "QAttention": 4}
"""The input index of the scale, for operators whose optional zero point must have its shape."""


@graph_pass
def convert_signedness(model: ir.Model) -> None:
    """Convert activations and weights. The types of the graph's inputs and outputs are kept."""
    nodes = [node for node in iter_nodes(model.graph) if node.domain in _DOMAINS]
    if processor.is_x86() and any(node.op_type in _QUANTIZED_TYPES for node in nodes):
        _SignConverter(model.graph).convert_nodes(nodes)


class _SignConverter:
    def __init__(self, graph: ir.Graph) -> None:
        self.editor = GraphEditor(graph, "signedness")
        self.saturates = processor.saturates_int8()
        self.copies: dict[tuple[ir.Value, object], ir.Value] = {}
        """Converted values by original value and graph. A graph of None means every scope."""

    def convert_nodes(self, nodes: list[ir.Node]) -> None:
        readers = self._find_unsigned_readers(nodes)
        weights = [node for node in nodes if self._should_become_signed(node)]
        for node in nodes:
            if node in readers:
                self._convert_reader(node)
            if _should_write_unsigned(node, readers):
                self._shift_zero_point(node, 2, node.inputs[1])
                node.attributes.pop("output_dtype", None)
                self._convert_output(node.outputs[0])
            elif self.saturates and node.op_type in _WEIGHT_INDICES:
                self._convert_weights_to_uint8(node)
        for node in weights:
            self._shift_zero_point(node, 2, node.inputs[1], _INT8)
            node.replace_input_with(0, self._get_shifted_copy(node.inputs[0], node, _INT8))
        self.editor.remove_unused()

    def _find_unsigned_readers(self, nodes: list[ir.Node]) -> set[ir.Node]:
        """Return the DequantizeLinear nodes that will read uint8, and the data movement before
        them.
        """
        readers: set[ir.Node] = set()
        for node in reversed(nodes):
            source = node.inputs[0] if node.inputs else None
            if source is None or source.dtype != _INT8:
                continue
            if node.op_type == "DequantizeLinear":
                if not self._should_stay_signed(node, source):
                    readers.add(node)
            elif _is_data_movement(node) and not readers.isdisjoint(_get_consumers(node.outputs)):
                readers.add(node)
        return readers

    def _should_stay_signed(self, node: ir.Node, source: ir.Value) -> bool:
        """Return whether the DequantizeLinear `node` reads int8 weights that should stay int8."""
        consumers = _find_weight_consumers(node)
        if not consumers or not _is_static_weight(source):
            return False
        if not self.saturates:
            return True
        weights = get_constant(source)
        return weights is not None and (
            not _can_saturate(weights)
            or all(_is_depthwise(consumer, weights) for consumer in consumers)
        )

    def _should_become_signed(self, node: ir.Node) -> bool:
        """Return whether `node` dequantizes constant uint8 weights for an integer product."""
        if self.saturates or node.op_type != "DequantizeLinear":
            return False
        if not all(v is None or v.const_value is not None for v in node.inputs):
            return False
        consumers = (
            _find_weight_consumers(node)
            if node.inputs[0] and node.inputs[0].dtype == _UINT8
            else []
        )
        return bool(consumers) and all(
            get_producer_type(consumer.inputs[0]) == node.op_type for consumer in consumers
        )

    def _convert_reader(self, node: ir.Node) -> None:
        if node.op_type == "DequantizeLinear":
            self._shift_zero_point(node, 2, node.inputs[1])
        elif node.op_type == "Pad" and get_input(node, 2) is None:
            self._shift_zero_point(node, 2, None)  # constant_value, which defaults to 0
        for index in range(len(node.inputs))[_DATA_INPUTS.get(node.op_type, _FIRST)]:
            if (value := node.inputs[index]) is not None and value.dtype == _INT8:
                node.replace_input_with(index, self._get_shifted_copy(value, node))
        for value in node.outputs:
            if value.dtype == _INT8:
                self._convert_output(value)

    def _convert_weights_to_uint8(self, node: ir.Node) -> None:
        activations = node.inputs[0]
        if activations is None or activations.dtype == _INT8:  # int8 x int8 kernels are exact
            return
        weight_indices = _WEIGHT_INDICES[node.op_type]
        weights = [get_input(node, index) for index in weight_indices]
        if any(value is None or not _is_signed(value, node, weight_indices) for value in weights):
            return
        arrays = [get_constant(value) for value in weights]
        if all(array is not None and not _can_saturate(array) for array in arrays):
            return
        if arrays[0] is not None and _is_depthwise(node, arrays[0]):
            return
        for index, zero_point in weight_indices.items():
            scale = (
                get_input(node, _SCALE_INDICES[node.op_type])
                if node.op_type in _SCALE_INDICES
                else None
            )
            self._shift_zero_point(node, zero_point, scale)
            node.replace_input_with(index, self._get_shifted_copy(node.inputs[index], node))

    def _shift_zero_point(
        self, node: ir.Node, index: int, scale: ir.Value | None, to: ir.DataType = _UINT8
    ) -> None:
        """Convert the zero point at `index`. An omitted one is 0, in the shape of `scale`."""
        if (zero_point := get_input(node, index)) is not None:
            node.replace_input_with(index, self._get_shifted_copy(zero_point, node, to))
            return
        shifted_zero = np.array(128 if to == _UINT8 else -128, to.numpy())
        if scale is None or scale.const_value is not None:
            shape = scale.const_value.shape.numpy() if scale and scale.const_value else ()
            zero_point = self.editor.constant(np.full(shape, shifted_zero))
        else:
            sizes = self.editor.insert_typed(node, "Shape", [scale], ir.DataType.INT64)
            zero_point = self.editor.insert_typed(
                node, "Expand", [self.editor.constant(shifted_zero), sizes]
            )
        node.resize_inputs(max(len(node.inputs), index + 1))
        node.replace_input_with(index, zero_point)

    def _get_shifted_copy(
        self, value: ir.Value | None, consumer: ir.Node, to: ir.DataType = _UINT8
    ) -> ir.Value:
        """Return a copy of `value` in the type `to`, which is in scope for `consumer`."""
        assert value is not None
        for key in ((value, None), (value, consumer.graph)):
            if key in self.copies:
                return self.copies[key]
        if (array := get_constant(value)) is not None:
            copy = self.editor.constant((array.view(np.uint8) ^ np.uint8(128)).view(to.numpy()))
        else:
            copy = self._insert_shift(value, consumer, to)
        self.copies[value, consumer.graph] = copy
        return copy

    def _convert_output(self, value: ir.Value) -> None:
        """Change `value` to uint8. Its consumers get an int8 copy, which is removed if unused."""
        identity = self.editor.detach_consumers(value)
        value.type = ir.TensorType(_UINT8)
        identity.replace_input_with(0, self._insert_shift(value, identity, _INT8))
        self.copies[identity.outputs[0], None] = value

    def _insert_shift(self, value: ir.Value, consumer: ir.Node, to: ir.DataType) -> ir.Value:
        """Add 128 modulo 256. Add takes 8-bit integers only from opset 14."""
        editor, sum_type = self.editor, to if self.editor.opset >= 14 else ir.DataType.INT32
        offset = editor.constant(np.array(128 if to == _UINT8 else -128, sum_type.numpy()))
        value = editor.insert_typed(consumer, "Cast", [value], sum_type, to=sum_type.value)
        value = editor.insert_typed(consumer, "Add", [value, offset])
        return (
            value
            if sum_type == to
            else editor.insert_typed(consumer, "Cast", [value], to, to=to.value)
        )


def _get_consumers(values: Iterable[ir.Value]) -> list[ir.Node]:
    return [node for value in values for node in value.consumers()]


def _should_write_unsigned(node: ir.Node, readers: set[ir.Node]) -> bool:
    """Return whether `node` is an int8 QuantizeLinear, other than of weights that stay int8."""
    if node.op_type != "QuantizeLinear" or node.outputs[0].dtype != _INT8:
        return False
    return not _is_static_weight(node.inputs[0]) or not readers.isdisjoint(
        node.outputs[0].consumers()
    )


def _is_data_movement(node: ir.Node) -> bool:
    if node.domain or node.op_type not in _DATA_INPUTS:
        return False
    if node.op_type == "Resize":  # other modes round, or insert `extrapolation_value`
        transform = node.attributes.get_string("coordinate_transformation_mode")
        is_cropping = transform == "tf_crop_and_resize"
        return node.attributes.get_string("mode", "nearest") == "nearest" and not is_cropping
    # Converting the gathered rows is cheaper than converting a constant table.
    return node.op_type not in ("Gather", "GatherND") or not _is_static_weight(node.inputs[0])


def _is_static_weight(value: ir.Value | None) -> bool:
    """Return whether `value` is a constant, possibly quantized or rearranged in the graph."""
    while value is not None and value.const_value is None:
        node = value.producer()
        if node is None or node.op_type not in ("QuantizeLinear", "Transpose", "Reshape"):
            return False
        value = node.inputs[0]
    return value is not None


def _is_signed(value: ir.Value, node: ir.Node, weight_indices: dict[int, int]) -> bool:
    """Return whether `value`, an input of `node`, is int8.

    onnx infers no type after a contrib operator, so fall back to the zero point's type.
    """
    zero_point = get_input(node, next(iter(weight_indices.values())))
    return (value.dtype or (zero_point.dtype if zero_point else None)) == _INT8


def _find_weight_consumers(node: ir.Node) -> list[ir.Node]:
    """Return the products that read `node`'s output as weights, or [] if it has other consumers."""
    consumers = []
    for consumer, index in node.outputs[0].uses():
        if consumer.op_type in ("Transpose", "Reshape") and (
            indirect_consumers := _find_weight_consumers(consumer)
        ):
            consumers += indirect_consumers
        elif index == 1 and consumer.op_type in PRODUCT_TYPES:
            consumers.append(consumer)
        else:
            return []
    return consumers


def _can_saturate(weights: Array) -> bool:
    return bool(
        weights.max(initial=0) > _MAX_SAFE_WEIGHT or weights.min(initial=0) < -_MAX_SAFE_WEIGHT
    )


def _is_depthwise(node: ir.Node, weights: Array) -> bool:
    """Return whether `node` is a depthwise convolution, whose kernel never saturates."""
    groups = node.attributes.get_int("group", 1)
    return node.op_type in ("Conv", "QLinearConv") and weights.shape[:2] == (groups, 1)
