"""Analyzes which Resize forms ONNX Runtime supports, and decomposes the others by axis."""

from typing import Any

import numpy as np

from hal.plugin import Mapper, Op, get_constant, is_float


def get_scales(resize: Op) -> list[float | None] | None:
    """Return the scale of each axis (None where it is unknown), or None for an unknown rank."""
    input_shape = resize.inputs[0].shape
    if input_shape is None:
        return None
    axes = [axis % len(input_shape) for axis in resize.attrs.get("axes") or range(len(input_shape))]
    scales = resize.input(1 if resize.opset < 11 else 2)
    if scales and scales.constant is not None and scales.constant.size:
        scales_by_axis = dict(zip(axes, scales.constant.tolist(), strict=False))
    else:
        output_shape = resize.outputs[0].shape or [None] * len(input_shape)
        scales_by_axis = {
            axis: _compute_size_ratio(input_shape[axis], output_shape[axis]) for axis in axes
        }
    return [scales_by_axis.get(axis, 1) for axis in range(len(input_shape))]


def _compute_size_ratio(input_size: Any, output_size: Any) -> float | None:
    if isinstance(input_size, int) and isinstance(output_size, int) and input_size:
        return output_size / input_size
    return 1 if input_size is not None and input_size == output_size else None


def get_scales_input(resize: Op) -> Any:
    """Return the `scales` value of a Resize or Upsample, or None if it has none or has `sizes`."""
    scales = resize.input(1 if resize.opset < 11 else 2)
    return None if scales is None or resize.input(3) else scales.value


def get_resized_axes(resize: Op) -> list[int]:
    """Return the non-negative axes to which `scales` applies, or [] if the rank is unknown."""
    rank = len(resize.inputs[0].shape or ())
    return [axis % rank for axis in resize.attrs.get("axes") or range(rank)] if rank else []


def _get_size_changes(resize: Op) -> list[tuple[bool, bool]]:
    """Return for each resized axis whether it may keep its size, and whether it may be scaled."""
    axes, value = get_resized_axes(resize), get_scales_input(resize)
    scales = resize.attrs.get("scales") if value is None else get_constant(value)
    old_shape, new_shape = resize.inputs[0].shape, resize.outputs[0].shape
    is_stretched = resize.attrs.get("keep_aspect_ratio_policy", "stretch") == "stretch"
    changes = []
    for index, axis in enumerate(axes):
        size = old_shape[axis]
        if scales is None:
            ratio = _compute_size_ratio(size, new_shape[axis]) if new_shape else None
            changes.append((ratio in (1, None), value is not None or not is_stretched))
        elif isinstance(size, int):
            scale = np.float32(scales[index])
            changes.append((int(np.float32(size) * scale) == size, bool(size > 1 and scale != 1)))
        else:  # from 1.5 on, only an axis of one element keeps its size, and copying it is correct
            changes.append((1 <= scales[index] < 1.5, scales[index] != 1))
    return changes


def may_copy_input(resize: Op) -> bool:
    """Return whether `scales` can move coordinates and leave the shape unchanged."""
    if get_scales_input(resize) is None and "scales" not in resize.attrs:
        return False
    changes = _get_size_changes(resize)
    return all(may_keep for may_keep, _ in changes) and any(scaled for _, scaled in changes)


def may_skip_axis(resize: Op) -> bool:
    """Return whether ONNX Runtime can skip an axis whose size stays, although it is resampled."""
    changes = _get_size_changes(resize)
    if resize.attrs.get("coordinate_transformation_mode") != "tf_crop_and_resize":
        return bool(resize.attrs.get("antialias")) and (True, True) in changes
    roi = resize.input(1)
    if not changes or roi is None or roi.constant is None or roi.constant.size != 2 * len(changes):
        return True
    is_cropped = (roi.constant.reshape(2, -1).T != (0, 1)).any(axis=1)
    return any(may_keep for (may_keep, _), crop in zip(changes, is_cropped, strict=True) if crop)


def has_resize_kernel(resize: Op) -> bool:
    """Return whether ONNX Runtime's `ScalesValidation` accepts `resize`. Unknown scales pass."""
    mode, scales = resize.attrs["mode"], get_scales(resize)
    if mode == "nearest" or scales is None:
        return True
    is_unscaled = [scale in (1, None) for scale in scales]
    if len(scales) != 4:
        is_trilinear = len(scales) == 3 or (len(scales) == 5 and is_unscaled[0] and is_unscaled[1])
        return len(scales) == 2 or (mode == "linear" and is_trilinear)
    shrinks = any(scale is not None and scale < 1 for scale in scales)
    supports_nhwc = mode == "linear" or bool(resize.attrs.get("antialias")) or not shrinks
    return is_unscaled[0] and (is_unscaled[1] or (is_unscaled[3] and supports_nhwc))


def decompose_resize(resize: Op, mapper: Mapper) -> Any:
    """Resize each axis separately, as the last axis of a matrix. Interpolation is separable."""
    x, attrs = resize.inputs[0], resize.attrs
    scales: Any = get_scales(resize)
    has_sizes, output_shape = resize.input(3), resize.outputs[0].shape
    is_separable = (
        attrs.get("keep_aspect_ratio_policy", "stretch") == "stretch"
        and attrs.get("coordinate_transformation_mode") != "tf_crop_and_resize"
    )
    if (
        has_resize_kernel(resize)
        or not scales
        or None in scales
        or not is_separable
        or resize.opset < 13
    ):
        return None
    if not resize.quantized and not is_float(x.dtype):  # each step would round
        return None
    last_axis, inferred_size = len(scales) - 1, mapper.constant([-1])
    for axis in (axis for axis, scale in enumerate(scales) if scale != 1):
        permutation = [
            {axis: last_axis, last_axis: axis}.get(index, index) for index in range(last_axis + 1)
        ]
        transposed = mapper.add("Transpose", x, perm=permutation)
        rows = mapper.add("Flatten", transposed, axis=last_axis)
        if has_sizes:
            sizes = _replace_last_size(mapper, rows, mapper.constant([output_shape[axis]]))
            (rows,) = mapper.repeat(rows, None, None, sizes, axes=None)
        else:
            factors = mapper.constant([1, scales[axis]], "float32")
            (rows,) = mapper.repeat(rows, None, factors, axes=None)
        transposed = mapper.add(
            "Reshape", rows, _replace_last_size(mapper, transposed, inferred_size)
        )
        x = mapper.add("Transpose", transposed, perm=permutation)
    return [x]


def _replace_last_size(mapper: Mapper, value: Any, last_size: Any) -> Any:
    """Return the shape of `value` with `last_size` as its last element."""
    shape, start, end = mapper.add("Shape", value), mapper.constant([0]), mapper.constant([-1])
    return mapper.add("Concat", mapper.add("Slice", shape, start, end), last_size, axis=0)
