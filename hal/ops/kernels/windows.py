"""Sliding windows over the spatial axes, computed independently of `hal.ops.window`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from hal.descriptors import Array


def create_trailing_slices(*bounds: Any) -> Any:
    """Return an index that slices the last axes, from their starts, stops and optional steps."""
    return (..., *map(slice, *bounds))


class Window:
    """The window of a convolution or pool, resolved for the spatial `input_shape`."""

    def __init__(
        self,
        input_shape: Sequence[int],
        kernel_shape: Sequence[int],
        strides: Sequence[int] = (),
        dilations: Sequence[int] = (),
        pads: Sequence[int] = (),
        auto_pad: str = "NOTSET",
        ceil_mode: int = 0,
    ) -> None:
        rank = len(input_shape)
        self.input_shape, self.kernel_shape = np.array(input_shape), np.array(kernel_shape)
        self.strides = np.array(strides or [1] * rank)
        self.dilations = np.array(dilations or [1] * rank)
        self.extents = (self.kernel_shape - 1) * self.dilations + 1
        is_explicit = auto_pad in ("NOTSET", "")
        pads = pads if pads and is_explicit else [0] * 2 * rank
        self.pads_begin, self.pads_end = np.reshape(pads, (2, -1))
        if auto_pad.startswith("SAME"):
            last_index = -(-self.input_shape // self.strides) - 1
            total = np.maximum(last_index * self.strides + self.extents - self.input_shape, 0)
            self.pads_begin = (total + (auto_pad == "SAME_LOWER")) // 2
            self.pads_end = total - self.pads_begin
        input_end = self.pads_begin + self.input_shape
        slack = input_end + self.pads_end - self.extents
        self.output_shape = slack // self.strides + 1
        if ceil_mode and is_explicit:  # A window that would start past the input is dropped.
            self.output_shape = -(-slack // self.strides) + 1
            self.output_shape -= (self.output_shape - 1) * self.strides >= input_end
        if (self.output_shape < 0).any():
            raise ValueError(
                f"window extent {self.extents} exceeds the input size {input_shape} plus padding"
            )

    def pad_input(self, x: Array, fill: Any, *, overhang_fill: Any = None) -> Array:
        """Pad `x` with `fill`, and with `overhang_fill` where `ceil_mode` exceeds the padding."""
        input_end = self.pads_begin + self.input_shape
        padded_shape = input_end + self.pads_end
        shape = np.maximum((self.output_shape - 1) * self.strides + self.extents, padded_shape)
        if (shape == self.input_shape).all():
            return x
        overhang_fill = fill if overhang_fill is None else overhang_fill
        result = np.full((*x.shape[: -len(shape)], *shape), overhang_fill, x.dtype)
        result[create_trailing_slices(padded_shape)] = fill
        result[create_trailing_slices(self.pads_begin, input_end)] = x
        return result

    def view_patches(self, padded: Array) -> Array:
        """Return a view of shape [*leading axes, *kernel_shape, *output_shape]."""
        leading_rank = padded.ndim - len(self.input_shape)
        steps = np.array(padded.strides[leading_rank:])
        shape = (*padded.shape[:leading_rank], *self.kernel_shape, *self.output_shape)
        strides = (*padded.strides[:leading_rank], *steps * self.dilations, *steps * self.strides)
        raw = padded.view(f"V{padded.itemsize}")  # as_strided rejects the types of ml_dtypes.
        return as_strided(raw, shape, strides, writeable=False).view(padded.dtype)

    def iterate_taps(self, padded: Array) -> Iterator[Array]:
        """Yield, for each kernel index in row-major order, a view of the elements that it reads."""
        patches: Any = self.view_patches(padded)
        all_outputs = [slice(None)] * len(self.input_shape)
        taps = product(*map(range, self.kernel_shape))
        return (patches[..., *tap, *all_outputs] for tap in taps)
