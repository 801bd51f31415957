"""Sliding-window geometry of convolution, transposed convolution and pooling.

Backends, front ends and graph passes share this module. The numpy kernels must not use it: they
compute the conformance kit's expected values, which have to expose an error made here.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple


class WindowAxis(NamedTuple):
    """The geometry of a window along one spatial axis.

    In a transposed convolution, `pad_begin` and `pad_end` are cropped from the output, and
    `output_padding` is appended to it.
    """

    kernel_size: int = 1
    stride: int = 1
    dilation: int = 1
    pad_begin: int = 0
    pad_end: int = 0
    output_padding: int = 0

    @property
    def extent(self) -> int:
        """The number of input elements that one window spans, including dilation gaps."""
        return (self.kernel_size - 1) * self.dilation + 1

    def count_windows(self, input_size: int, *, round_up: bool = False) -> int:
        """Count the windows in the padded input. The result is below 1 if none fits.

        With `round_up`, a last window that extends past the padding is counted too.
        """
        slack = self.pad_begin + input_size + self.pad_end - self.extent
        return (slack + (self.stride - 1 if round_up else 0)) // self.stride + 1

    def compute_output_size(self, input_size: int, *, ceil_mode: bool = False) -> int:
        """Return ONNX's output size: `ceil_mode` drops a last window that starts past the input."""
        count = self.count_windows(input_size, round_up=ceil_mode)
        return count - (ceil_mode and (count - 1) * self.stride >= self.pad_begin + input_size)

    def compute_transposed_output_size(self, input_size: int) -> int:
        """Return the output size of a transposed convolution."""
        full_size = (input_size - 1) * self.stride + self.extent + self.output_padding
        return full_size - self.pad_begin - self.pad_end

    def pad_same(self, input_size: int, *, lower: bool = False) -> WindowAxis:
        """Return a copy with SAME padding, whose output size is `ceil(input_size / stride)`.

        An odd element goes to the end, or with `lower` to the beginning. If `stride` or
        `kernel_size` is 1, the padding does not depend on `input_size`.
        """
        return self._split_padding(self.extent - 1 - (input_size - 1) % self.stride, lower)

    def pad_for_ceil_mode(self) -> WindowAxis:
        """Return a copy that yields, without `ceil_mode`, the windows that this yields with it.

        This holds for every input size if `pad_end` is less than `extent`.
        """
        return self._replace(pad_end=min(self.pad_end + self.stride - 1, self.extent - 1))

    def pad_transposed(
        self, input_size: int, output_size: int, *, lower: bool = False
    ) -> WindowAxis:
        """Return a copy whose transposed convolution maps `input_size` to `output_size`.

        Excess output is cropped as in `pad_same`. Missing output is added to `output_padding`.
        """
        unpadded = self._replace(pad_begin=0, pad_end=0)
        excess = unpadded.compute_transposed_output_size(input_size) - output_size
        cropped = self._split_padding(excess, lower)
        return cropped._replace(output_padding=self.output_padding + max(-excess, 0))

    def _split_padding(self, total: int, lower: bool) -> WindowAxis:
        total = max(total, 0)
        pad_begin = (total + lower) // 2
        return self._replace(pad_begin=pad_begin, pad_end=total - pad_begin)


def read_window_axes(
    attributes: Mapping[str, Any], kernel_shape: Sequence[int] | None = None
) -> list[WindowAxis]:
    """Return the axes that a node's explicit `attributes` describe, ignoring `auto_pad`.

    `kernel_shape` defaults to the attribute of that name, which a convolution may omit.
    """
    kernel_shape = attributes["kernel_shape"] if kernel_shape is None else kernel_shape
    rank = len(kernel_shape)
    pads = attributes.get("pads") or [0] * 2 * rank
    fields = zip(
        kernel_shape,
        attributes.get("strides") or [1] * rank,
        attributes.get("dilations") or [1] * rank,
        pads[:rank],
        pads[rank:],
        attributes.get("output_padding") or [0] * rank,
        strict=True,
    )
    return list(map(WindowAxis._make, fields))


def resolve_window_axes(
    attributes: Mapping[str, Any],
    input_sizes: Sequence[int],
    kernel_shape: Sequence[int] | None = None,
) -> list[WindowAxis]:
    """Return the axes of a convolution or pool, with `auto_pad` resolved for `input_sizes`."""
    axes, auto_pad = read_window_axes(attributes, kernel_shape), attributes.get("auto_pad", "")
    if not auto_pad.startswith("SAME"):
        return axes
    return [
        axis.pad_same(size, lower=auto_pad == "SAME_LOWER")
        for axis, size in zip(axes, input_sizes, strict=True)
    ]


def resolve_transposed_window_axes(
    attributes: Mapping[str, Any],
    input_sizes: Sequence[int],
    kernel_shape: Sequence[int] | None = None,
) -> list[WindowAxis]:
    """Return the axes of a ConvTranspose, with `auto_pad` and `output_shape` resolved."""
    axes, auto_pad = read_window_axes(attributes, kernel_shape), attributes.get("auto_pad", "")
    output_sizes = attributes.get("output_shape")
    if not output_sizes:
        if not auto_pad.startswith("SAME"):
            return axes
        output_sizes = [size * axis.stride for axis, size in zip(axes, input_sizes, strict=True)]
    sizes = zip(axes, input_sizes, output_sizes[-len(axes) :], strict=True)
    return [
        axis.pad_transposed(input_size, output_size, lower=auto_pad != "SAME_UPPER")
        for axis, input_size, output_size in sizes
    ]


def create_window_attributes(axes: Sequence[WindowAxis]) -> dict[str, list[int]]:
    """Return the ONNX attributes of `axes`. `output_padding` is omitted if it is all zeros."""
    attributes = {
        "kernel_shape": [axis.kernel_size for axis in axes],
        "pads": [axis.pad_begin for axis in axes] + [axis.pad_end for axis in axes],
        "strides": [axis.stride for axis in axes],
        "dilations": [axis.dilation for axis in axes],
    }
    if any(output_padding := [axis.output_padding for axis in axes]):
        attributes["output_padding"] = output_padding
    return attributes
