"""Reads an image file, and converts it to the shape and type of a model's input."""

from __future__ import annotations

import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import numpy as np

from hal.descriptors import Array, FrozenModel, TensorDesc, is_float
from hal.errors import InputError

if TYPE_CHECKING:
    from PIL import Image, ImageFile

_MODES_BY_CHANNEL_COUNT = {1: "L", 3: "RGB", 4: "RGBA"}
_LAYOUTS_BY_RANK = {4: ("NCHW", "NHWC"), 3: ("CHW", "HWC"), 2: ("HW",)}
_PNG_BIT_DEPTHS = {"1": 1, "L;2": 2, "L;4": 4, "L": 8, "RGB": 8, "I;16B": 16, "RGB;16B": 16}
"""By Pillow's raw mode, for the PNG color types whose tRNS chunk names one transparent color."""


class ImageOptions(FrozenModel):
    """A pixel becomes `(value / 255 - mean) / std`, with one number or one for each channel."""

    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None
    fit: Literal["stretch", "crop"] = "stretch"
    """`crop` preserves the aspect ratio, and crops both ends of the longer side."""


def read_image(path: Path, desc: TensorDesc, options: ImageOptions) -> Array:
    """Return the image with its EXIF orientation applied, in the shape and type of `desc`.

    Without a mean or std, the pixels span the full range of an 8-bit input, which is how
    quantized image models are calibrated. With one, real values are quantized by `desc.quant`.
    """
    from PIL import Image, ImageOps

    image = _decode_image(path)
    layout = _infer_layout(desc, path)
    sizes = {a: n for a, n in zip(layout, desc.shape or (), strict=False) if isinstance(n, int)}
    channel_count = sizes.get("C", 3 if "C" in layout else 1)
    if image.has_transparency_data and channel_count != 4:  # Hidden pixels have arbitrary colors.
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image.convert(_MODES_BY_CHANNEL_COUNT[channel_count])
    size = sizes.get("W", image.width), sizes.get("H", image.height)
    resize = ImageOps.fit if options.fit == "crop" else Image.Image.resize
    image = resize(image, size, Image.Resampling.BILINEAR)
    pixels = _convert_pixels(
        np.asarray(image).reshape(size[1], size[0], channel_count), desc, options
    )
    batch = np.broadcast_to(pixels, (sizes.get("N", 1), *pixels.shape))
    missing_axes = [axis for axis in "NHWC" if axis not in layout]
    transposed = batch.transpose(["NHWC".index(axis) for axis in (*missing_axes, *layout)])
    return np.ascontiguousarray(transposed[(0,) * len(missing_axes)])


def _decode_image(path: Path) -> Image.Image:
    """Return the first frame with its EXIF orientation applied, and 8 bits per channel."""
    from PIL import Image, ImageOps, UnidentifiedImageError

    try:
        with (
            warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning),
            Image.open(path) as source,
        ):
            if source.format == "PNG" and "transparency" in source.info and source.mode != "P":
                return _decode_png_with_color_key(source)
            image = ImageOps.exif_transpose(source)
    except UnidentifiedImageError as error:
        raise InputError(
            f"{path} is not an image that Pillow reads, and not named .npy, .npz or .json"
        ) from error
    except Image.DecompressionBombError as error:
        max_pixel_count = 2 * (Image.MAX_IMAGE_PIXELS or 0)
        raise InputError(f"{path} has over {max_pixel_count:,} pixels: scale it down") from error
    if image.mode[0] not in "IF":
        return image
    pixels = np.asarray(image)  # convert() would clip these to 0..255.
    if image.mode.startswith("I;16") or (image.mode, source.format) == ("I", "PPM"):
        return Image.fromarray((pixels >> 8).astype(np.uint8))
    if image.mode == "F" and 0 <= pixels.min() <= pixels.max() <= 1:
        return Image.fromarray(np.rint(pixels * 255).astype(np.uint8))
    raise InputError(
        f"{path} has 32-bit pixels from {pixels.min()} to {pixels.max()}, and does not define "
        "which value is white: save it with 8 or 16 bits, or as .npy"
    )


def _decode_png_with_color_key(png: ImageFile.ImageFile) -> Image.Image:
    """Return an upright 8-bit image whose alpha is 0 where a pixel equals the tRNS color.

    The color is in the file's bit depth, but Pillow compares it with samples scaled to 8 bits.
    """
    from PIL import Image, ImageOps

    raw_mode, color_key = str(png.tile[0][3]), np.array(png.info["transparency"])
    max_value = (1 << _PNG_BIT_DEPTHS[raw_mode]) - 1
    if raw_mode == "RGB;16B":
        # Pillow retains the high byte of each sample. The opposite byte order yields the low byte.
        assert png.fp is not None
        low_png = Image.open(png.fp)
        low_png.tile = [tile._replace(args="RGB;16L") for tile in low_png.tile]
        low_bytes = np.asarray(ImageOps.exif_transpose(low_png))
        pixels = np.asarray(ImageOps.exif_transpose(png))
        samples = pixels.astype(np.uint16) << 8 | low_bytes
    elif raw_mode == "I;16B":
        samples = np.asarray(ImageOps.exif_transpose(png))
        pixels = (samples >> 8).astype(np.uint8)
    else:
        pixels = np.asarray(ImageOps.exif_transpose(png).convert(Image.getmodebase(png.mode)))
        samples = pixels // (255 // max_value)
    is_opaque = np.atleast_3d(samples != (color_key & max_value)).any(axis=2)
    return Image.fromarray(np.dstack([pixels, is_opaque * np.uint8(255)]))


def _infer_layout(desc: TensorDesc, path: Path) -> str:
    shape = desc.shape
    rank = 4 if shape is None else len(shape)
    layouts = (desc.layout,) if desc.layout else _LAYOUTS_BY_RANK.get(rank, ())
    for channel_count in (3, 1, 4, None):  # In order of probability. None is a dynamic size.
        for layout in layouts:
            if not {"H", "W"} <= set(layout) <= set("NHWC"):
                continue
            size = dict(zip(layout, shape or (), strict=False)).get("C", 1)
            if (size if isinstance(size, int) else None) == channel_count:
                return layout
    raise InputError(
        f"{path} is an image, but input {desc.name!r} is {desc}, which is not an image shape"
    )


def _convert_pixels(pixels: Array, desc: TensorDesc, options: ImageOptions) -> Array:
    dtype = np.dtype(np.float32 if desc.dtype is None else desc.dtype)
    if not is_float(dtype) and not (options.mean or options.std):
        if dtype == np.int8:
            return (pixels.astype(np.int16) - 128).astype(np.int8)
        if dtype == np.uint8 or not desc.quant:
            return pixels.astype(dtype)
    mean, std = (np.array(v, np.float32) for v in (options.mean or (0,), options.std or (1,)))
    if not {mean.size, std.size} <= {1, pixels.shape[-1]} or not std.all():
        raise InputError(
            f"mean and std need 1 or {pixels.shape[-1]} numbers, and std must not be 0"
        )
    if mean.max() > 1:
        raise InputError("mean and std are for pixels in 0..1: divide both by 255")
    normalized = (pixels.astype(np.float32) / 255 - mean) / std
    if desc.quant:
        return desc.quant.quantize(normalized)
    if not is_float(dtype):
        raise InputError(f"input {desc.name!r} is {desc} and not quantized: omit mean and std")
    return normalized.astype(dtype)
