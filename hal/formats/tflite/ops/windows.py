"""Reads the strides, dilations and padding of convolution and pooling operators."""

from typing import Any

from hal.errors import DeclineError
from hal.formats.tflite.context import OperatorContext
from hal.formats.tflite.tensors import Tensor
from hal.ops.window import create_window_attributes, read_window_axes

SAME_PADDING = 0
STRIDES, DILATIONS = "stride_{}", "dilation_{}_factor"
"""Option name patterns for `read_spatial_option`."""


def read_spatial_option(op: OperatorContext, pattern: str, axis_count: int) -> list[int]:
    """Return the positive option `pattern` for each spatial axis, in the order d, h, w."""
    values = [op.options[pattern.format(axis)] for axis in "dhw"[-axis_count:]]
    if min(values) < 1:
        raise ValueError(f"the options {pattern.format('*')} must be positive, but are {values}")
    return values


def read_window_attributes(
    op: OperatorContext, x: Tensor, kernel_shape: list[int], has_dilations: bool = False
) -> dict[str, Any]:
    """Return the attributes of a Conv or pool over `x`, with explicit `pads` where possible."""
    rank = len(kernel_shape)
    attrs: dict[str, Any] = {"kernel_shape": kernel_shape}
    attrs["strides"] = read_spatial_option(op, STRIDES, rank)
    if x.rank != rank + 2 or min(kernel_shape) < 1:
        raise ValueError(f"kernel shape {kernel_shape} is invalid for an input of rank {x.rank}")
    if has_dilations:
        attrs["dilations"] = read_spatial_option(op, DILATIONS, rank)
    if op.options["padding"] != SAME_PADDING:
        return attrs
    axes = list(zip(read_window_axes(attrs), x.shape[1:], strict=False))
    # A window of extent 2 is padded only at the end, where excess padding does not change results.
    if any(size is None and axis.stride > 1 and axis.extent > 2 for axis, size in axes):
        if any(axis.dilation > 1 for axis, _ in axes):
            raise DeclineError("SAME padding with strides and dilations requires static sizes")
        return attrs | {"auto_pad": "SAME_UPPER"}
    padded_axes = [axis.pad_same(size or 1) for axis, size in axes]
    return attrs | {"pads": create_window_attributes(padded_axes)["pads"]}
