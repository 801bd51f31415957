"""Output sizes and source coordinates of Resize and ConvTranspose."""

from __future__ import annotations

from typing import Any

import numpy as np

from hal.conformance.case import CaseData
from hal.conformance.cases.edge.registry import parse_case, register_cases
from hal.descriptors import Array


def _interpolate_rows(x: Array, coordinates: Array) -> Array:
    """Sample the last axis of `x` linearly, and clamp `coordinates` to its ends."""
    rows = [np.interp(coordinates, np.arange(row.size), row) for row in x.reshape(-1, x.shape[-1])]
    return np.reshape(rows, (*x.shape[:-1], -1)).astype(x.dtype)


@register_cases("Resize", "equal-size-scale", variants=["constant", "dynamic", "input"])
def build_equal_size_resize(_: str, dtype: str, variant: str) -> CaseData:
    """A scale of 1.125 keeps a width of 5, and still moves the coordinates."""
    scales = {"scales": np.array([1, 1, 1, 1.125], np.float32)}
    images = [np.arange(2 * n, dtype=dtype).reshape(1, 1, 2, n) ** 2 for n in (5, 16)]
    feeds = [{"x": x} for x in images[: 2 if variant == "dynamic" else 1]]

    def compute_expected(x: Array, **_: Any) -> Array:
        return _interpolate_rows(x, (np.arange(int(x.shape[-1] * 1.125)) + 0.5) / 1.125 - 0.5)

    node = 'y = Resize<mode = "linear">(x, "", scales)'
    if variant == "input":
        return parse_case(node, feeds[0] | scales, compute_expected)
    return parse_case(node, feeds, compute_expected, constants=scales)


@register_cases("Resize", "equal-size-crop", variants=["all-axes", "one-axis"])
def build_equal_size_crop(_: str, dtype: str, variant: str) -> CaseData:
    height = 1 if variant == "all-axes" else 3
    roi = np.array([0, 0, 0, 0.25, 1, 1, 1, 0.75], np.float32)
    return parse_case(
        'y = Resize<mode = "linear", coordinate_transformation_mode = "tf_crop_and_resize">'
        '(x, roi, "", sizes)',
        {"x": 10 * np.arange(5, dtype=dtype).reshape(1, 1, 1, 5)},
        lambda x: _interpolate_rows(x, np.linspace(1, 3, 5)).repeat(height, axis=2),
        constants={"roi": roi, "sizes": np.array([1, 1, height, 5], np.int64)},
        opset=19,
    )


_ALIGNED_RESIZE = 'Resize<mode = "linear", coordinate_transformation_mode = "align_corners">'


@register_cases("Resize", "align-corners", variants=["0.6", "1.8"])
@register_cases("graph", "resize-align-corners", "int8 uint8", ["0.6", "1.8"])
def build_aligned_resize(_: str, dtype: str, scale: str) -> CaseData:
    """The coordinates follow from the integer output width, which 4 * scale is not."""
    constants = {"scales": np.array([1, 1, 1, float(scale)], np.float32)}
    nodes = f'y = {_ALIGNED_RESIZE}(x, "", scales)'
    if dtype != "float32":
        constants |= {"step": np.array(1, np.float32), "zero": np.array(0, dtype)}
        nodes = f"""real = DequantizeLinear(x, step, zero)
            resized = {_ALIGNED_RESIZE}(real, "", scales) y = QuantizeLinear(resized, step, zero)"""
    coordinates = np.linspace(0, 3, int(4 * float(scale)))
    feed = {"x": np.array([[[[0, 28, 56, 84]]]], dtype)}
    return parse_case(
        nodes, feed, lambda x: _interpolate_rows(x, coordinates), constants=constants, opset=19
    )


@register_cases("ConvTranspose", "SAME_UPPER", variants=["output-padding", "short-kernel"])
def build_upper_transposed_convolution(_: str, dtype: str, variant: str) -> CaseData:
    return _build_transposed_convolution("SAME_UPPER", dtype, variant)


@register_cases("ConvTranspose", "SAME_LOWER", variants=["output-padding", "short-kernel"])
def build_lower_transposed_convolution(_: str, dtype: str, variant: str) -> CaseData:
    return _build_transposed_convolution("SAME_LOWER", dtype, variant)


def _build_transposed_convolution(auto_pad: str, dtype: str, variant: str) -> CaseData:
    """The output size is the input size times the stride, whatever the kernel and padding."""
    stride, kernel_size, output_padding = (3, 3, 1) if variant == "output-padding" else (3, 2, 0)
    kernel = np.arange(1, kernel_size + 1, dtype=dtype)
    start = (max(kernel_size + output_padding - stride, 0) + (auto_pad == "SAME_LOWER")) // 2

    def compute_expected(x: Array) -> Array:
        upsampled = np.zeros(x.size * stride, dtype)
        upsampled[::stride] = x.ravel()
        return np.convolve(upsampled, kernel)[start : start + upsampled.size].reshape(1, 1, -1)

    attributes = (
        f'auto_pad = "{auto_pad}", strides = [{stride}], output_padding = [{output_padding}]'
    )
    feed, constants = {"x": np.array([[[1, 10, 100]]], dtype)}, {"w": kernel.reshape(1, 1, -1)}
    node = f"y = ConvTranspose<{attributes}>(x, w)"
    return parse_case(node, feed, compute_expected, constants=constants)
