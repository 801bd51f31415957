"""Batch, instance and layer normalization."""

from typing import Any

import numpy as np

from hal.graph.value_info import is_standard_op
from hal.webnn.arguments import Ints, Shape, check_enum, parse_axes, parse_axis
from hal.webnn.datatypes import FLOAT_TYPES, parse_coefficient
from hal.webnn.emitter import NodeInput, invert_permutation
from hal.webnn.operand import MLOperand
from hal.webnn.operators.base import BuilderBase, define_operator
from hal.webnn.operators.specs import OperandSpec, check_shapes
from hal.webnn.operators.windows import MLInputOperandLayout, get_layout_permutation

_VECTOR = OperandSpec("input", 1)


def _resolve_scale_and_bias(
    input: MLOperand, scale: MLOperand | None, bias: MLOperand | None, shape: Shape
) -> tuple[NodeInput, NodeInput]:
    """Check the shapes of `scale` and `bias`, and return them. They default to ones and zeros."""
    check_shapes(scale=(scale, shape), bias=(bias, shape))
    return scale or np.ones(shape, input.data_type), bias or np.zeros(shape, input.data_type)


class NormalizationOperators(BuilderBase):
    def _emit_normalization(
        self,
        op_type: str,
        input: MLOperand,
        permutation: Ints,
        *parameters: NodeInput,
        epsilon: float,
        **attrs: Any,
    ) -> MLOperand:
        """Emit a node between transposes by `permutation` and by its inverse."""
        emitter, epsilon = self._emitter, parse_coefficient("epsilon", epsilon, input.data_type)
        value = emitter.add(
            op_type,
            emitter.add_transpose(input, permutation),
            *parameters,
            epsilon=epsilon,
            **attrs,
        )
        return self._create_result(
            emitter.add_transpose(value, invert_permutation(permutation)), input
        )

    @define_operator(
        input=OperandSpec(FLOAT_TYPES, min_rank=1),
        mean=_VECTOR,
        variance=_VECTOR,
        scale=_VECTOR,
        bias=_VECTOR,
    )
    def batch_normalization(
        self,
        input: MLOperand,
        mean: MLOperand,
        variance: MLOperand,
        *,
        scale: MLOperand | None = None,
        bias: MLOperand | None = None,
        axis: int = 1,
        epsilon: float = 1e-5,
        label: str = "",
    ) -> MLOperand:
        """Return (x - mean) / sqrt(variance + epsilon) * scale + bias, for channels on `axis`."""
        emitter, rank = self._emitter, len(input.shape)
        axis = parse_axis(axis, rank)
        vector_shape = (input.shape[axis],)
        check_shapes(mean=(mean, vector_shape), variance=(variance, vector_shape))
        affine = _resolve_scale_and_bias(input, scale, bias, vector_shape)
        permutation = [other for other in range(rank) if other != axis]
        permutation.insert(1, axis)
        x = (
            emitter.add_transpose(input, permutation)
            if rank > 1
            else emitter.add_reshape(input, (1, *vector_shape))
        )
        node_mean: NodeInput = mean
        if not is_standard_op(x.producer(), "Conv"):
            # Backends compute x * a + b, which cancels catastrophically if x is near the mean, so
            # subtract it first. After a Conv, backends fold the node into the weights instead.
            x = emitter.add("Sub", x, emitter.add_reshape(mean, vector_shape + (1,) * (rank - 2)))
            node_mean = np.zeros(vector_shape, input.data_type)
        epsilon = parse_coefficient("epsilon", epsilon, input.data_type)
        y = emitter.add("BatchNormalization", x, *affine, node_mean, variance, epsilon=epsilon)
        y = (
            emitter.add_transpose(y, invert_permutation(permutation))
            if rank > 1
            else emitter.add_reshape(y, vector_shape)
        )
        return self._create_result(y, input)

    @define_operator(input=OperandSpec(FLOAT_TYPES, 4), scale=_VECTOR, bias=_VECTOR)
    def instance_normalization(
        self,
        input: MLOperand,
        *,
        scale: MLOperand | None = None,
        bias: MLOperand | None = None,
        epsilon: float = 1e-5,
        layout: MLInputOperandLayout = "nchw",
        label: str = "",
    ) -> MLOperand:
        """Normalize each channel of each image to mean 0 and variance 1, then scale and shift."""
        check_enum("layout", layout, MLInputOperandLayout)
        vectors = _resolve_scale_and_bias(input, scale, bias, (input.shape[layout.index("c")],))
        permutation = get_layout_permutation(layout, "nchw")
        return self._emit_normalization(
            "InstanceNormalization", input, permutation, *vectors, epsilon=epsilon
        )

    @define_operator(input=FLOAT_TYPES, scale="input", bias="input")
    def layer_normalization(
        self,
        input: MLOperand,
        *,
        scale: MLOperand | None = None,
        bias: MLOperand | None = None,
        axes: Ints | None = None,
        epsilon: float = 1e-5,
        label: str = "",
    ) -> MLOperand:
        """Normalize the input to mean 0 and variance 1 over `axes`, then scale and shift.

        `axes` defaults to all but the first. `scale` and `bias` have the sizes of `axes`, in order.
        """
        emitter, rank = self._emitter, len(input.shape)
        axes = parse_axes(range(1, rank) if axes is None else axes, rank)
        affine = _resolve_scale_and_bias(
            input, scale, bias, tuple(input.shape[axis] for axis in axes)
        )
        if not axes:  # each element is its own mean
            epsilon = parse_coefficient("epsilon", epsilon, input.data_type)
            vectors = (emitter.add_reshape(parameter, (1,)) for parameter in affine)
            column = emitter.add_reshape(input, (-1, 1))
            value = emitter.add("LayerNormalization", column, *vectors, epsilon=epsilon)
            return self._create_result(emitter.add_reshape(value, input.shape), input)
        permutation = [other for other in range(rank) if other not in axes] + list(axes)
        return self._emit_normalization(
            "LayerNormalization", input, permutation, *affine, epsilon=epsilon, axis=-len(axes)
        )
