"""Reductions along axes."""

from typing import Literal

import numpy as np

from hal.webnn.arguments import Ints, Shape, check_enum, parse_axes, parse_axis
from hal.webnn.datatypes import ALL_TYPES, FLOAT_TYPES, DataTypes, parse_data_type
from hal.webnn.operand import MLOperand
from hal.webnn.operators.base import BuilderBase, define_operator
from hal.webnn.operators.specs import OperandSpec

Axes = Ints | None
IndexType = Literal["int32", "int64"]

_SUM_TYPES: DataTypes = (*FLOAT_TYPES, "int32", "uint32", "int64", "uint64")
_OPS_FOR_EMPTY_AXES = {"ReduceL1": "Abs", "ReduceL2": "Abs", "ReduceLogSum": "Log"}


def _compute_reduced_shape(shape: Shape, axes: Shape, keep_dimensions: bool) -> list[int]:
    return [
        1 if axis in axes else n
        for axis, n in enumerate(shape)
        if keep_dimensions or axis not in axes
    ]


class ReductionOperators(BuilderBase):
    def _emit_reduction(
        self, op_type: str, input: MLOperand, axes: Axes, keep_dimensions: bool
    ) -> MLOperand:
        emitter, rank = self._emitter, len(input.shape)
        axes = parse_axes(range(rank) if axes is None else axes, rank)
        if axes:
            value = emitter.add(op_type, input, sorted(axes), keepdims=int(bool(keep_dimensions)))
        elif op_type == "ReduceSumSquare":
            value = emitter.add("Mul", input, input)
        else:
            value = emitter.add(_OPS_FOR_EMPTY_AXES.get(op_type, "Identity"), input)
        return self._create_result(
            value, input, _compute_reduced_shape(input.shape, axes, keep_dimensions)
        )

    @define_operator(input=_SUM_TYPES)
    def reduce_l1(
        self, input: MLOperand, *, axes: Axes = None, keep_dimensions: bool = False, label: str = ""
    ) -> MLOperand:
        """Return the sum of absolute values along `axes` (default: all)."""
        return self._emit_reduction("ReduceL1", input, axes, keep_dimensions)

    @define_operator(input=FLOAT_TYPES)
    def reduce_l2(
        self, input: MLOperand, *, axes: Axes = None, keep_dimensions: bool = False, label: str = ""
    ) -> MLOperand:
        """Return the square root of the sum of squares along `axes` (default: all)."""
        return self._emit_reduction("ReduceL2", input, axes, keep_dimensions)

    @define_operator(input=FLOAT_TYPES)
    def reduce_log_sum(
        self, input: MLOperand, *, axes: Axes = None, keep_dimensions: bool = False, label: str = ""
    ) -> MLOperand:
        """Return the logarithm of the sum along `axes` (default: all)."""
        return self._emit_reduction("ReduceLogSum", input, axes, keep_dimensions)

    @define_operator(input=FLOAT_TYPES)
    def reduce_log_sum_exp(
        self, input: MLOperand, *, axes: Axes = None, keep_dimensions: bool = False, label: str = ""
    ) -> MLOperand:
        """Return the logarithm of the sum of exp(x) along `axes` (default: all)."""
        return self._emit_reduction("ReduceLogSumExp", input, axes, keep_dimensions)

    @define_operator(input=ALL_TYPES)
    def reduce_max(
        self, input: MLOperand, *, axes: Axes = None, keep_dimensions: bool = False, label: str = ""
    ) -> MLOperand:
        """Return the maximum along `axes` (default: all)."""
        return self._emit_reduction("ReduceMax", input, axes, keep_dimensions)

    @define_operator(input=FLOAT_TYPES)
    def reduce_mean(
        self, input: MLOperand, *, axes: Axes = None, keep_dimensions: bool = False, label: str = ""
    ) -> MLOperand:
        """Return the mean along `axes` (default: all)."""
        return self._emit_reduction("ReduceMean", input, axes, keep_dimensions)

    @define_operator(input=ALL_TYPES)
    def reduce_min(
        self, input: MLOperand, *, axes: Axes = None, keep_dimensions: bool = False, label: str = ""
    ) -> MLOperand:
        """Return the minimum along `axes` (default: all)."""
        return self._emit_reduction("ReduceMin", input, axes, keep_dimensions)

    @define_operator(input=_SUM_TYPES)
    def reduce_product(
        self, input: MLOperand, *, axes: Axes = None, keep_dimensions: bool = False, label: str = ""
    ) -> MLOperand:
        """Return the product along `axes` (default: all)."""
        return self._emit_reduction("ReduceProd", input, axes, keep_dimensions)

    @define_operator(input=_SUM_TYPES)
    def reduce_sum(
        self, input: MLOperand, *, axes: Axes = None, keep_dimensions: bool = False, label: str = ""
    ) -> MLOperand:
        """Return the sum along `axes` (default: all)."""
        return self._emit_reduction("ReduceSum", input, axes, keep_dimensions)

    @define_operator(input=_SUM_TYPES)
    def reduce_sum_square(
        self, input: MLOperand, *, axes: Axes = None, keep_dimensions: bool = False, label: str = ""
    ) -> MLOperand:
        """Return the sum of squares along `axes` (default: all)."""
        return self._emit_reduction("ReduceSumSquare", input, axes, keep_dimensions)

    def _emit_arg_reduction(
        self,
        op_type: str,
        input: MLOperand,
        axis: int,
        keep_dimensions: bool,
        index_type: IndexType,
    ) -> MLOperand:
        emitter, axis = self._emitter, parse_axis(axis, len(input.shape))
        data_type = parse_data_type(index_type, "output_data_type")
        check_enum("output_data_type", data_type, IndexType)
        index = emitter.add_cast(
            emitter.add(op_type, input, axis=axis, keepdims=int(bool(keep_dimensions))),
            "int64",
            data_type,
        )
        return self._create_result(
            index, input, _compute_reduced_shape(input.shape, (axis,), keep_dimensions), data_type
        )

    @define_operator(input=OperandSpec(min_rank=1))
    def arg_max(
        self,
        input: MLOperand,
        axis: int,
        *,
        keep_dimensions: bool = False,
        output_data_type: IndexType = "int32",
        label: str = "",
    ) -> MLOperand:
        """Return the index of the maximum along `axis`."""
        return self._emit_arg_reduction("ArgMax", input, axis, keep_dimensions, output_data_type)

    @define_operator(input=OperandSpec(min_rank=1))
    def arg_min(
        self,
        input: MLOperand,
        axis: int,
        *,
        keep_dimensions: bool = False,
        output_data_type: IndexType = "int32",
        label: str = "",
    ) -> MLOperand:
        """Return the index of the minimum along `axis`."""
        return self._emit_arg_reduction("ArgMin", input, axis, keep_dimensions, output_data_type)

    @define_operator(input=OperandSpec(_SUM_TYPES, min_rank=1))
    def cumulative_sum(
        self,
        input: MLOperand,
        axis: int,
        *,
        exclusive: bool = False,
        reversed: bool = False,
        label: str = "",
    ) -> MLOperand:
        """Return the cumulative sum along `axis`.

        `exclusive` omits each element from its own sum. `reversed` sums from the end of the axis.
        """
        axis_input = np.array(parse_axis(axis, len(input.shape)), np.int64)
        attrs = {"exclusive": int(bool(exclusive)), "reverse": int(bool(reversed))}
        (value,) = self._emitter.add_node("CumSum", (input, axis_input), attrs)
        return self._create_result(value, input)
