"""Quantization and dequantization, with parameters per tensor, per axis or per block."""

import numpy as np
import onnx_ir as ir

from hal.webnn.datatypes import BYTE_TYPES, FLOAT_TYPES, DataTypes
from hal.webnn.errors import ValidationError
from hal.webnn.operand import MLOperand
from hal.webnn.operators.base import BuilderBase, define_operator
from hal.webnn.operators.specs import check_shapes

_QUANTIZED_TYPES: DataTypes = (*BYTE_TYPES, "int32", "uint32")
_CLIP_LIMIT = np.array(2**33, np.float32)
"""Outside the range of every 32-bit type after adding a zero point, and safe to cast to int64."""


def _check_block_shapes(input: MLOperand, scale: MLOperand, zero_point: MLOperand) -> None:
    pairs = zip(input.shape, scale.shape, strict=False)
    if len(scale.shape) != len(input.shape) or any(
        size % block_count for size, block_count in pairs
    ):
        raise ValidationError(
            f"scale {list(scale.shape)} must have the rank of the input {list(input.shape)}, "
            "and each of its sizes must divide the input's"
        )
    check_shapes(zero_point=(zero_point, scale.shape))


class QuantizationOperators(BuilderBase):
    def _try_emit_onnx_node(
        self, op_type: str, input: MLOperand, scale: MLOperand, zero_point: MLOperand
    ) -> ir.Value | None:
        """Emit `op_type`, which backends fuse, for a per-tensor or per-axis scale. Else None."""
        emitter = self._emitter
        match [axis for axis, block_count in enumerate(scale.shape) if block_count > 1]:
            case []:
                emit = emitter.add_elementwise if op_type == "QuantizeLinear" else emitter.add
                return emit(
                    op_type,
                    input,
                    emitter.add_reshape(scale, ()),
                    emitter.add_reshape(zero_point, ()),
                )
            case [axis] if scale.shape[axis] == input.shape[axis]:
                vectors = (
                    emitter.add_reshape(parameter, (scale.shape[axis],))
                    for parameter in (scale, zero_point)
                )
                return emitter.add(op_type, input, *vectors, axis=axis)
        return None

    def _reshape_into_blocks(
        self, input: MLOperand, scale: MLOperand, zero_point: MLOperand
    ) -> tuple[ir.Value, ir.Value, ir.Value]:
        """Split each axis into (block count, block size), so that the three operands broadcast."""
        size_pairs = [
            pair
            for size, block_count in zip(input.shape, scale.shape, strict=True)
            for pair in ((block_count, block_count), (size // block_count, 1))
            if pair[0] > 1
        ]
        data_shape, parameter_shape = [n for n, _ in size_pairs], [n for _, n in size_pairs]
        reshape = self._emitter.add_reshape
        return (
            reshape(input, data_shape),
            reshape(scale, parameter_shape),
            reshape(zero_point, parameter_shape),
        )

    @define_operator(input=_QUANTIZED_TYPES, scale=FLOAT_TYPES, zero_point="input")
    def dequantize_linear(
        self, input: MLOperand, scale: MLOperand, zero_point: MLOperand, *, label: str = ""
    ) -> MLOperand:
        """Return (x - zero_point) * scale.

        `scale` and `zero_point` have the input's rank, and one element for each block.
        """
        _check_block_shapes(input, scale, zero_point)
        emit, cast = self._emitter.add, self._emitter.add_cast
        integer_type, float_type = input.data_type, scale.data_type
        zero_points = self._emitter.get_constant_data(zero_point)
        is_symmetric = zero_points is not None and not zero_points.any()
        value = None
        if integer_type in BYTE_TYPES or (integer_type == "int32" and is_symmetric):
            value = self._try_emit_onnx_node("DequantizeLinear", input, scale, zero_point)
        if value is None:
            x, factor, zero = self._reshape_into_blocks(input, scale, zero_point)
            exact_type = "float32" if integer_type in BYTE_TYPES else "int64"
            steps = emit(
                "Sub", cast(x, integer_type, exact_type), cast(zero, integer_type, exact_type)
            )
            product = emit(
                "Mul", cast(steps, exact_type, "float32"), cast(factor, float_type, "float32")
            )
            value = self._emitter.add_reshape(cast(product, "float32", float_type), input.shape)
        return self._create_result(value, input, data_type=float_type)

    @define_operator(input=FLOAT_TYPES, scale="input", zero_point=_QUANTIZED_TYPES)
    def quantize_linear(
        self, input: MLOperand, scale: MLOperand, zero_point: MLOperand, *, label: str = ""
    ) -> MLOperand:
        """Return round_even(x / scale) + zero_point, saturated to the type of `zero_point`.

        `scale` and `zero_point` have the input's rank, and one element for each block.
        """
        _check_block_shapes(input, scale, zero_point)
        emit, cast = self._emitter.add, self._emitter.add_cast
        integer_type, float_type = zero_point.data_type, input.data_type
        value = None
        if integer_type in BYTE_TYPES:
            value = self._try_emit_onnx_node("QuantizeLinear", input, scale, zero_point)
        if value is None:
            x, factor, zero = self._reshape_into_blocks(input, scale, zero_point)
            exact_type = "float32" if integer_type in BYTE_TYPES else "int64"
            ratio = emit("Div", cast(x, float_type, "float32"), cast(factor, float_type, "float32"))
            steps = emit("Clip", emit("Round", ratio), np.asarray(-_CLIP_LIMIT), _CLIP_LIMIT)
            shifted = emit(
                "Add", cast(steps, "float32", exact_type), cast(zero, integer_type, exact_type)
            )
            limits = np.iinfo(integer_type)
            clipped = emit(
                "Clip", shifted, *(np.array(n, exact_type) for n in (limits.min, limits.max))
            )
            value = self._emitter.add_reshape(cast(clipped, exact_type, integer_type), input.shape)
        return self._create_result(value, input, data_type=integer_type)
