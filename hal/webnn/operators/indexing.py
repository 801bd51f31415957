"""Gather and scatter. Negative indices count from the end, and all indices are clamped."""

import numpy as np
import onnx_ir as ir

from hal.webnn.arguments import Shape, parse_axis, replace_axis
from hal.webnn.datatypes import DataTypes
from hal.webnn.errors import ValidationError
from hal.webnn.operand import MLOperand
from hal.webnn.operators.base import BuilderBase, define_operator
from hal.webnn.operators.specs import OperandSpec, check_shapes

_INDEX_TYPES: DataTypes = ("int32", "uint32", "int64")
_DATA, _INDICES = OperandSpec(min_rank=1), OperandSpec(_INDEX_TYPES, min_rank=1)


def _parse_elements_axis(input: MLOperand, indices: MLOperand, axis: int) -> int:
    """Return `axis`, after checking that `indices` matches the input's size on all other axes."""
    axis = parse_axis(axis, len(input.shape))
    size = indices.shape[axis] if axis < len(indices.shape) else 1
    check_shapes(indices=(indices, replace_axis(input.shape, axis, size)))
    return axis


def _compute_slices_shape(input: MLOperand, indices: MLOperand) -> Shape:
    """Return the shape of the slices at the coordinates in the last axis of `indices`."""
    coordinate_length = indices.shape[-1]
    if coordinate_length > len(input.shape):
        raise ValidationError(
            f"indices has coordinates of {coordinate_length} components, but the input has "
            f"rank {len(input.shape)}"
        )
    return indices.shape[:-1] + input.shape[coordinate_length:]


class IndexingOperators(BuilderBase):
    def _clamp_indices(self, indices: MLOperand, sizes: int | Shape) -> ir.Value:
        """Clamp `indices` to [-size, size - 1], because ONNX rejects indices that are out of range.

        `sizes` is one size for all indices, or one for each component of a coordinate.
        """
        emitter, limits = self._emitter, np.array(sizes, np.int64)
        if (constant := emitter.get_constant_data(indices)) is not None:
            clamped = constant.astype(np.int64).clip(-limits, limits - 1) % limits
            return emitter.convert_input(np.asarray(clamped))
        data_type = "int32" if indices.data_type == "int32" and not limits.ndim else "int64"
        value = emitter.add_cast(indices, indices.data_type, data_type)
        minimum, maximum = np.asarray(-limits, data_type), np.asarray(limits - 1, data_type)
        return emitter.add("Min", emitter.add("Max", value, minimum), maximum)

    @define_operator(input=_DATA, indices=_INDEX_TYPES)
    def gather(
        self, input: MLOperand, indices: MLOperand, *, axis: int = 0, label: str = ""
    ) -> MLOperand:
        """Return the input's slices at `indices` along `axis`, like numpy's `take`."""
        axis = parse_axis(axis, len(input.shape))
        value = self._emitter.add(
            "Gather", input, self._clamp_indices(indices, input.shape[axis]), axis=axis
        )
        return self._create_result(value, input, replace_axis(input.shape, axis, *indices.shape))

    @define_operator(input=_DATA, indices=_INDICES)
    def gather_elements(
        self, input: MLOperand, indices: MLOperand, *, axis: int = 0, label: str = ""
    ) -> MLOperand:
        """Gather one element for each index along `axis`, like numpy's `take_along_axis`."""
        axis = _parse_elements_axis(input, indices, axis)
        clamped = self._clamp_indices(indices, input.shape[axis])
        value = self._emitter.add("GatherElements", input, clamped, axis=axis)
        return self._create_result(value, input, indices.shape)

    @define_operator(input=_DATA, indices=_INDICES)
    def gather_nd(self, input: MLOperand, indices: MLOperand, *, label: str = "") -> MLOperand:
        """Return the input's slices at the coordinates in the last axis of `indices`."""
        shape = _compute_slices_shape(input, indices)
        clamped = self._clamp_indices(indices, input.shape[: indices.shape[-1]])
        return self._create_result(self._emitter.add("GatherND", input, clamped), input, shape)

    @define_operator(input=_DATA, indices=_INDICES, updates=OperandSpec("input", min_rank=1))
    def scatter_elements(
        self,
        input: MLOperand,
        indices: MLOperand,
        updates: MLOperand,
        *,
        axis: int = 0,
        label: str = "",
    ) -> MLOperand:
        """Return a copy of the input with `updates` at the positions `gather_elements` reads."""
        axis = _parse_elements_axis(input, indices, axis)
        check_shapes(updates=(updates, indices.shape))
        clamped = self._clamp_indices(indices, input.shape[axis])
        value = self._emitter.add("ScatterElements", input, clamped, updates, axis=axis)
        return self._create_result(value, input)

    @define_operator(input=_DATA, indices=_INDICES, updates="input")
    def scatter_nd(
        self, input: MLOperand, indices: MLOperand, updates: MLOperand, *, label: str = ""
    ) -> MLOperand:
        """Return a copy of the input with `updates` at the positions `gather_nd` reads."""
        check_shapes(updates=(updates, _compute_slices_shape(input, indices)))
        clamped = self._clamp_indices(indices, input.shape[: indices.shape[-1]])
        return self._create_result(self._emitter.add("ScatterND", input, clamped, updates), input)
