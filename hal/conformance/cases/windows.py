"""Convolution, pooling and resizing, with every attribute that affects their geometry."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from hal.conformance.case_builder import CaseBuilder
from hal.conformance.cases.family import register_family
from hal.conformance.distributions import Normal, Uniform
from hal.descriptors import get_integer_range
from hal.ops.kernels.windows import Window


def choose_window(
    case: CaseBuilder, rank: int, *, allow_dilation: bool = True
) -> tuple[list[int], dict[str, Any]]:
    """Return the spatial sizes of an input, and the attributes of a window that fits in it."""
    random_kernel = case.draw_integers(1, 5 if rank < 3 else 3, rank)
    kernel = case.choose([3] * rank, [1] * rank, [2] * rank, [3] * rank, random_kernel)
    strides = case.choose(None, [2] * rank, case.draw_integers(1, 3, rank))
    dilations = None
    if allow_dilation:
        dilations = case.choose(None, None, [2] * rank, case.draw_integers(1, 3, rank))
    explicit_paddings = "none", "half-kernel", "half-extent", "uneven", "uneven"
    padding = case.choose(*explicit_paddings, "SAME_UPPER", "SAME_LOWER", "VALID")
    attributes = {"kernel_shape": kernel, "strides": strides, "dilations": dilations}
    extent = (np.array(kernel) - 1) * (dilations or 1) + 1
    if padding == "half-extent":
        attributes["pads"] = (extent // 2).tolist() * 2
    elif padding == "half-kernel":
        attributes["pads"] = [size // 2 for size in kernel] * 2
    elif padding == "uneven":
        attributes["pads"] = [case.draw_integers(0, size - 1, 1)[0] for size in kernel * 2]
    sizes = (extent + case.draw_integers(1, (40, 12, 4)[rank - 1], rank)).tolist()
    return sizes, {**attributes, "auto_pad": padding if padding.isupper() else None}


def choose_channels(case: CaseBuilder) -> tuple[int, int, int]:
    """Return a convolution's group count, and the input and output channels per group."""
    return case.choose(
        (1, 3, 8), (1, 16, 16), (1, 17, 35), (1, 1, 1), (12, 1, 1), (5, 1, 2), (2, 3, 5)
    )


def _add_convolution(
    case: CaseBuilder, sizes: list[int], channel_counts: tuple[int, int, int], **attributes: Any
) -> None:
    group, in_channels, out_channels = channel_counts
    kernel = attributes["kernel_shape"]
    weight_channels = group * out_channels, in_channels
    if case.op_type == "ConvTranspose":
        weight_channels = group * in_channels, out_channels
    x = case.add_input((case.choose_batch_size(), group * in_channels, *sizes))
    w = case.add_operand(
        (*weight_channels, *kernel), Normal((in_channels * math.prod(kernel)) ** -0.5)
    )
    bias = case.add_weight((group * out_channels,)) if case.choose(True, True, False) else None
    attributes["kernel_shape"] = case.choose(kernel, None)
    case.add(case.op_type, x, w, bias, group=group if group > 1 else None, **attributes)


@register_family("conv", "Conv", float32=72, float16=4)
def build_conv(case: CaseBuilder) -> None:
    case.choose_opset()
    sizes, attributes = choose_window(case, case.choose(2, 2, 2, 2, 1, 3))
    _add_convolution(case, sizes, choose_channels(case), **attributes)


@register_family("wide_conv", "Conv", kind="large", float32=5)
def build_large_conv(case: CaseBuilder) -> None:
    """Layers of real networks, with sizes slightly above the usual tile sizes."""
    size, channel_counts, kernel, stride = (
        (35, (1, 67, 70), 3, 1),
        (15, (1, 259, 131), 1, 1),
        (67, (1, 3, 33), 7, 2),
        (37, (70, 1, 1), 3, 2),
        (7, (1, 520, 20), 3, 1),
    )[case.index]
    window = {"kernel_shape": [kernel] * 2, "pads": [kernel // 2] * 4, "strides": [stride] * 2}
    _add_convolution(case, [size, size + 2], channel_counts, **window)


@register_family("conv_transpose", "ConvTranspose", float32=32, float16=1)
def build_conv_transpose(case: CaseBuilder) -> None:
    case.choose_opset()
    rank = case.choose(2, 2, 1, 2, 1, 3)
    sizes, attributes = choose_window(case, rank)
    strides, kernel = np.array(attributes["strides"] or [1] * rank), attributes["kernel_shape"]
    extent = (np.array(kernel) - 1) * (attributes["dilations"] or 1) + 1
    if (extent < strides).any():  # SAME would need negative padding, which ONNX lacks.
        attributes["auto_pad"] = None
    if not attributes["auto_pad"] and case.choose(True, False):
        attributes["output_padding"] = (strides - 1).tolist()
    elif not attributes["auto_pad"] and "pads" not in attributes:
        attributes["output_shape"] = ((np.array(sizes) - 1) * strides + (extent + 1) // 2).tolist()
    _add_convolution(case, sizes, choose_channels(case), **attributes)


def _is_last_window_dropped(sizes: list[int], attributes: dict[str, Any]) -> bool:
    """Return whether ceil_mode's last window starts after the input, as only opset 22 defines."""
    names = ("kernel_shape", "strides", "dilations", "pads")
    kernel, strides, dilations, pads = (attributes.get(name) or () for name in names)
    window = Window(sizes, kernel, strides, dilations, pads, ceil_mode=1)
    covered_size = (window.output_shape - 1) * window.strides + window.extents
    return bool((covered_size < window.pads_begin + sizes + window.pads_end).any())


def choose_pool_window(case: CaseBuilder, rank: int) -> tuple[list[int], dict[str, Any]]:
    """Return the result of `choose_window`, with the pooling attributes added."""
    sizes, attributes = choose_window(
        case, rank, allow_dilation=case.op_type == "MaxPool" or case.opset >= 19
    )
    attributes["ceil_mode"] = None if attributes["auto_pad"] else case.choose(None, 1)
    if attributes["ceil_mode"] and case.opset < 22 and _is_last_window_dropped(sizes, attributes):
        case.opset = 22
    if case.op_type == "AveragePool":
        # Engines and onnx's reference disagree on the divisor of a dilated window that overruns.
        is_ambiguous = attributes["ceil_mode"] and attributes["dilations"]
        attributes["count_include_pad"] = case.choose(None, None if is_ambiguous else 1)
    if case.op_type == "LpPool":
        attributes["p"] = case.choose(None, 1, 3)
    return sizes, attributes


@register_family("pool", "AveragePool", float32=40, float16=2)
@register_family("pool", "MaxPool", float32=40, float16=2, int8=2, uint8=2)
@register_family("pool", "LpPool", float32=12)
def build_pool(case: CaseBuilder) -> None:
    case.choose_opset(18 if case.op_type == "LpPool" else 12)
    sizes, attributes = choose_pool_window(case, case.choose(2, 2, 2, 1, 3))
    # With all inputs negative, a maximum exposes zero padding.
    distribution = None if get_integer_range(case.dtype) else case.choose(None, Uniform(-3, -1))
    output_count = 1
    allows_indices = case.op_type == "MaxPool" and case.dtype == np.float32
    if allows_indices and case.choose(False, False, False, True):
        output_count, attributes["storage_order"] = 2, case.choose(None, 1, 1)
    x = case.add_input((case.choose_batch_size(), case.choose(1, 3, 16, 19), *sizes), distribution)
    case.add_multi_output(case.op_type, output_count, x, **attributes)


@register_family("global_pool", "GlobalAveragePool GlobalMaxPool", float32=5, float16=1)
def build_global_pool(case: CaseBuilder) -> None:
    shape = case.choose((19, 7, 7), (3, 37, 41), (5, 33), (2, 3, 4, 5), (16, 1, 1))
    case.add(case.op_type, case.add_input((case.choose_batch_size(), *shape), Uniform(-3, 1)))


@register_family("resize", "Resize", float32=60, float16=2)
def build_resize(case: CaseBuilder) -> None:
    """Mode nearest uses sizes whose coordinates are exact in float32, so that ties are exact."""
    case.choose_opset(13)
    mode = case.choose("nearest", "linear", "nearest", "linear", "cubic")
    coordinate_mode = case.choose(
        None, "asymmetric", "align_corners", "pytorch_half_pixel", None, "other"
    )
    if coordinate_mode == "other":
        case.opset = 19
        coordinate_mode = case.choose("half_pixel_symmetric", *["tf_crop_and_resize"] * 2)
    input_sizes, output_sizes = case.choose(
        ((4, 6), (8, 12)), ((8, 12), (4, 3)), ((5, 3), (20, 6)), ((4, 4), (1, 8))
    )
    if coordinate_mode in ("align_corners", "tf_crop_and_resize"):
        input_sizes, output_sizes = case.choose(((5, 3), (9, 9)), ((9, 5), (5, 3)))
    elif mode != "nearest":
        input_sizes, output_sizes = case.choose(
            (input_sizes, output_sizes), ((7, 9), (10, 13)), ((11, 9), (4, 7))
        )
    attributes: dict[str, Any] = {"mode": mode, "coordinate_transformation_mode": coordinate_mode}
    if mode == "nearest":
        attributes["nearest_mode"] = case.choose(
            None, "floor", "ceil", "round_prefer_ceil", "floor"
        )
    elif mode == "cubic":
        attributes["cubic_coeff_a"] = case.choose(None, -0.5)
        attributes["exclude_outside"] = case.choose(None, 1)
    if mode != "nearest" and case.opset >= 18 and coordinate_mode is None:
        attributes["antialias"] = case.choose(None, 1)
    leading_sizes = [] if case.opset >= 18 and case.choose(False, True) else [2, 3]
    attributes["axes"] = None if leading_sizes else case.choose([2, 3], [-2, -1])
    x, roi = case.add_input((2, 3, *input_sizes)), None
    if coordinate_mode == "tf_crop_and_resize":
        starts = [0] * len(leading_sizes) + [0.25, -0.25]
        ends = [1] * len(leading_sizes) + [0.75, 1.25]
        roi, attributes["extrapolation_value"] = case.constant(starts + ends, np.float32), 7.5
    scales = np.divide(output_sizes, input_sizes)
    if (scales * 4 % 1).any() or roi or case.choose(0, 1):
        case.add("Resize", x, roi, None, [*leading_sizes, *output_sizes], **attributes)
    else:
        all_scales = case.constant([1] * len(leading_sizes) + [*scales], np.float32)
        case.add("Resize", x, roi, all_scales, **attributes)


@register_family("keep_aspect_ratio", "Resize", float32=2)
def build_aspect_ratio_resize(case: CaseBuilder) -> None:
    x, policy = case.add_input((1, 3, 6, 8)), case.choose("not_larger", "not_smaller")
    sizes = case.constant([9, 20])
    case.add(
        "Resize", x, None, None, sizes, mode="linear", axes=[2, 3], keep_aspect_ratio_policy=policy
    )


@register_family("any_axes", "Resize", float32=12)
def build_resize_of_any_axes(case: CaseBuilder) -> None:
    """Channels-last layouts, resized channel and batch axes, and ranks other than 4."""
    image_scales = (1, 0.5, 0.5, 1), (1, 2, 2, 1), (1, 2, 1, 2), (2, 1, 1, 1)
    scales = case.choose(*image_scales, (2,), (1, 0.5, 2), (1, 2, 2, 2, 1))
    shape, mode = (2, 4, 6, 3, 2)[: len(scales)], case.choose("linear", "cubic")
    x = case.add_input(shape)
    if case.choose(False, True):
        case.add(
            "Resize", x, None, None, case.constant(np.multiply(shape, scales), np.int64), mode=mode
        )
    else:
        case.add("Resize", x, None, case.constant(scales, np.float32), mode=mode)


@register_family("grid_sample", "GridSample", float32=12)
def build_grid_sample(case: CaseBuilder) -> None:
    case.opset = 20
    x = case.add_input((2, 3, 5, 7))
    case.add(
        "GridSample",
        x,
        case.add_input((2, 4, 6, 2), Uniform(-1.3, 1.3)),
        mode=case.choose(None, "nearest", "cubic"),
        padding_mode=case.choose(None, "border", "reflection"),
        align_corners=case.choose(None, 1),
    )
