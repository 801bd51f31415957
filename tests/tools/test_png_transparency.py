"""PNG transparency in every color type and bit depth, on files encoded here without Pillow."""

import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from hal import TensorDesc
from hal.tools.array_files import read_inputs

GRAY, RGB, PALETTE, GRAY_ALPHA, RGB_ALPHA = 0, 2, 3, 4, 6
IS_TRANSPARENT = np.array([[True, False, False], [False, False, True]])


def write_png(path, samples, color_type, bit_depth, **extra_chunks):
    height, width = samples.shape[:2]
    bits = samples.reshape(height, -1, 1) >> np.arange(bit_depth)[::-1] & 1
    rows = np.packbits(bits.reshape(height, -1), axis=1)
    chunks = {
        "IHDR": struct.pack(">IIBBBBB", width, height, bit_depth, color_type, 0, 0, 0),
        **extra_chunks,
        "IDAT": zlib.compress(np.insert(rows, 0, 0, axis=1).tobytes()),
        "IEND": b"",
    }
    with path.open("wb") as file:
        file.write(b"\x89PNG\r\n\x1a\n")
        for name, data in chunks.items():
            body = name.encode() + data
            file.write(len(data).to_bytes(4) + body + zlib.crc32(body).to_bytes(4))
    return path


def read_pixels(path, channel_count=3):
    desc = TensorDesc(name="x", dtype="uint8", shape=("h", "w", channel_count), layout="HWC")
    return read_inputs([str(path)], [desc])["x"]


def compute_expected_pixels(colors, bit_depth):
    scaled = colors >> 8 if bit_depth == 16 else colors * 255 // (2**bit_depth - 1)
    return np.broadcast_to(np.where(IS_TRANSPARENT[..., None], 255, scaled), (2, 3, 3))


@pytest.mark.parametrize("is_rotated", [False, True])
@pytest.mark.parametrize(
    ("color_type", "bit_depth", "color_key"),
    [
        (GRAY, 1, [0]),
        (GRAY, 1, [1]),
        (GRAY, 2, [1]),
        (GRAY, 4, [6]),
        (GRAY, 8, [100]),
        (GRAY, 16, [0]),
        (GRAY, 16, [0x1234]),
        (RGB, 8, [1, 2, 3]),
        (RGB, 16, [0, 0, 0]),
        (RGB, 16, [0x1234, 0x5678, 0x9ABC]),
    ],
)
def test_color_key_matches_exactly(tmp_path, color_type, bit_depth, color_key, is_rotated):
    samples = np.tile(color_key, (2, 3, 1))
    samples[~IS_TRANSPARENT, -1] ^= 1  # Opaque pixels differ from the key in the lowest bit only.
    chunks = {"tRNS": np.array(color_key, ">u2").tobytes()}
    if is_rotated:
        exif = Image.Exif()
        exif[0x0112] = 6
        chunks["eXIf"] = exif.tobytes().removeprefix(b"Exif\0\0")
    stored_samples = np.rot90(samples, is_rotated)
    path = write_png(tmp_path / "x.png", stored_samples, color_type, bit_depth, **chunks)
    np.testing.assert_array_equal(read_pixels(path), compute_expected_pixels(samples, bit_depth))
    np.testing.assert_array_equal(read_pixels(path, 4)[..., 3], ~IS_TRANSPARENT * 255)


@pytest.mark.parametrize("bit_depth", [1, 2, 4, 8])
def test_palette_alpha_is_applied(tmp_path, bit_depth):
    palette, indices = np.array([[10, 20, 30], [40, 50, 60]]), IS_TRANSPARENT.astype(int)
    chunks = {"PLTE": palette.astype(np.uint8).tobytes(), "tRNS": b"\xff\x00"}
    path = write_png(tmp_path / "x.png", indices, PALETTE, bit_depth, **chunks)
    np.testing.assert_array_equal(read_pixels(path), compute_expected_pixels(palette[indices], 8))


@pytest.mark.parametrize("bit_depth", [8, 16])
@pytest.mark.parametrize(("color_type", "color_count"), [(GRAY_ALPHA, 1), (RGB_ALPHA, 3)])
def test_alpha_channel_is_applied(tmp_path, color_type, color_count, bit_depth):
    colors = np.random.default_rng(0).integers(2**bit_depth, size=(2, 3, color_count))
    samples = np.dstack([colors, ~IS_TRANSPARENT * (2**bit_depth - 1)])
    path = write_png(tmp_path / "x.png", samples, color_type, bit_depth)
    np.testing.assert_array_equal(read_pixels(path), compute_expected_pixels(colors, bit_depth))
