"""Convolution and transposed convolution."""

import operator
from typing import Any, Literal

from hal.ops.window import WindowAxis, create_window_attributes
from hal.webnn.arguments import (
    Ints,
    check_enum,
    parse_integer,
    parse_integers,
)
from hal.webnn.datatypes import FLOAT_TYPES
from hal.webnn.emitter import NodeInput
from hal.webnn.errors import ValidationError
from hal.webnn.operand import MLOperand
from hal.webnn.operators.base import BuilderBase, define_operator
from hal.webnn.operators.specs import OperandSpec, check_shapes
from hal.webnn.operators.windows import (
    MLInputOperandLayout,
    compute_output_sizes,
    get_layout_permutation,
    parse_window_axes,
    permute_shape,
)

MLConv2dFilterOperandLayout = Literal["oihw", "hwio", "ohwi", "ihwo"]
MLConvTranspose2dFilterOperandLayout = Literal["iohw", "hwoi", "ohwi"]

_OPERANDS = {
    "input": OperandSpec(FLOAT_TYPES, 4),
    "filter": OperandSpec("input", 4),
    "bias": OperandSpec("input", 1),
}


def _parse_groups(groups: int, *channel_counts: int) -> int:
    groups = parse_integer("groups", groups, minimum=1)
    for count in channel_counts:
        if count % groups:
            raise ValidationError(f"{count} channels cannot be divided into {groups} groups")
    return groups


def _check_channels(actual: int, expected: int, input_layout: str, filter_layout: str) -> None:
    if actual != expected:
        raise ValidationError(
            f"the input ({input_layout}) has {actual} channels, "
            f"but the filter ({filter_layout}) expects {expected}"
        )


class ConvolutionOperators(BuilderBase):
    @define_operator(**_OPERANDS)
    def conv2d(
        self,
        input: MLOperand,
        filter: MLOperand,
        *,
        padding: Ints = (0, 0, 0, 0),
        strides: Ints = (1, 1),
        dilations: Ints = (1, 1),
        groups: int = 1,
        input_layout: MLInputOperandLayout = "nchw",
        filter_layout: MLConv2dFilterOperandLayout = "oihw",
        bias: MLOperand | None = None,
        label: str = "",
    ) -> MLOperand:
        """Apply a 2-D convolution. `padding` is [top, bottom, left, right].

        The filter's "i" axis has the input channels of one group.
        """
        check_enum("input_layout", input_layout, MLInputOperandLayout)
        check_enum("filter_layout", filter_layout, MLConv2dFilterOperandLayout)
        batch_size, in_channels, *input_sizes = permute_shape(input.shape, input_layout, "nchw")
        out_channels, group_channels, *kernel = permute_shape(filter.shape, filter_layout, "oihw")
        axes = parse_window_axes(kernel, padding, strides, dilations)
        groups = _parse_groups(groups, in_channels, out_channels)
        _check_channels(in_channels, group_channels * groups, input_layout, filter_layout)
        check_shapes(bias=(bias, (out_channels,)))
        shape = batch_size, out_channels, *compute_output_sizes(axes, input_sizes)
        weights = self._emitter.add_transpose(filter, get_layout_permutation(filter_layout, "oihw"))
        attrs = create_window_attributes(axes) | {"group": groups}
        return self._emit_in_nchw("Conv", input, (weights, bias), attrs, input_layout, shape)

    @define_operator(**_OPERANDS)
    def conv_transpose2d(
        self,
        input: MLOperand,
        filter: MLOperand,
        *,
        padding: Ints = (0, 0, 0, 0),
        strides: Ints = (1, 1),
        dilations: Ints = (1, 1),
        output_padding: Ints = (0, 0),
        output_sizes: Ints | None = None,
        groups: int = 1,
        input_layout: MLInputOperandLayout = "nchw",
        filter_layout: MLConvTranspose2dFilterOperandLayout = "iohw",
        bias: MLOperand | None = None,
        label: str = "",
    ) -> MLOperand:
        """Apply a transposed 2-D convolution, and crop `padding`: [top, bottom, left, right].

        `output_padding` extends the bottom and right by less than a stride, and `output_sizes`
        overrides it. The filter's "o" axis has the output channels of one group.
        """
        check_enum("input_layout", input_layout, MLInputOperandLayout)
        check_enum("filter_layout", filter_layout, MLConvTranspose2dFilterOperandLayout)
        batch_size, in_channels, *input_sizes = permute_shape(input.shape, input_layout, "nchw")
        filter_inputs, group_channels, *kernel = permute_shape(filter.shape, filter_layout, "iohw")
        axes = parse_window_axes(kernel, padding, strides, dilations)
        groups = _parse_groups(groups, in_channels)
        _check_channels(in_channels, filter_inputs, input_layout, filter_layout)
        check_shapes(bias=(bias, (group_channels * groups,)))
        min_sizes = list(map(WindowAxis.compute_transposed_output_size, axes, input_sizes))
        output_padding = parse_integers("output_padding", output_padding, 2)
        if output_sizes is None:
            sizes = tuple(map(operator.add, min_sizes, output_padding))
        else:
            sizes = parse_integers("output_sizes", output_sizes, 2)
            output_padding = tuple(map(operator.sub, sizes, min_sizes))
        axes = [a._replace(output_padding=n) for a, n in zip(axes, output_padding, strict=True)]
        if not all(0 <= axis.output_padding < axis.stride for axis in axes):
            option = "output_padding" if output_sizes is None else "output_sizes"
            raise ValidationError(
                f"{option} makes the output {list(sizes)}, but each size must be at least that in "
                f"{min_sizes}, and exceed it by less than the stride"
            )
        shape = batch_size, group_channels * groups, *sizes
        weights = self._emitter.add_transpose(filter, get_layout_permutation(filter_layout, "iohw"))
        attrs = create_window_attributes(axes) | {"group": groups}
        return self._emit_in_nchw(
            "ConvTranspose", input, (weights, bias), attrs, input_layout, shape
        )

    def _emit_in_nchw(
        self,
        op_type: str,
        input: MLOperand,
        parameters: tuple[NodeInput | None, ...],
        attrs: dict[str, Any],
        layout: str,
        nchw_shape: Ints,
    ) -> MLOperand:
        """Emit an NCHW node between transposes from and to `layout`."""
        emitter = self._emitter
        value = emitter.add_transpose(input, get_layout_permutation(layout, "nchw"))
        value = emitter.add(op_type, value, *parameters, **attrs)
        value = emitter.add_transpose(value, get_layout_permutation("nchw", layout))
        return self._create_result(value, input, permute_shape(nchw_shape, "nchw", layout))
