"""The layouts and window options that convolution and pooling share."""

from typing import Literal

from hal.ops.window import WindowAxis
from hal.webnn.arguments import Ints, Shape, parse_integers
from hal.webnn.errors import ValidationError

MLInputOperandLayout = Literal["nchw", "nhwc"]


def get_layout_permutation(source: str, target: str) -> Shape:
    """Return the permutation from layout `source` to `target`. Each letter names an axis."""
    return tuple(map(source.index, target))


def permute_shape(shape: Ints, source: str, target: str) -> Shape:
    """Convert `shape` from layout `source` to `target`."""
    return tuple(shape[axis] for axis in get_layout_permutation(source, target))


def parse_window_axes(
    kernel_shape: Ints, padding: Ints, strides: Ints, dilations: Ints
) -> list[WindowAxis]:
    """Validate an operator's window options, and return the height and width axes."""
    padding = parse_integers("padding", padding, 4)
    strides = parse_integers("strides", strides, 2, minimum=1)
    dilations = parse_integers("dilations", dilations, 2, minimum=1)
    return list(map(WindowAxis, kernel_shape, strides, dilations, padding[::2], padding[1::2]))


def compute_output_sizes(
    axes: list[WindowAxis], input_sizes: Ints, *, round_up: bool = False
) -> list[int]:
    """Return the number of windows along each axis, or raise if no window fits."""
    output_sizes = []
    for axis, size in zip(axes, input_sizes, strict=True):
        output_sizes.append(axis.count_windows(size, round_up=round_up))
        if output_sizes[-1] < 1:
            raise ValidationError(
                f"the window spans {axis.extent} elements, but the padded input has only "
                f"{axis.pad_begin + size + axis.pad_end}"
            )
    return output_sizes
