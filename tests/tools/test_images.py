import numpy as np
import pytest
from PIL import Image

from hal import InputError, QuantParams, TensorDesc
from hal.tools.array_files import read_inputs
from hal.tools.images import ImageOptions

PIXELS = np.random.default_rng(0).integers(0, 256, (4, 6, 3), dtype=np.uint8)


def read_image_input(path, dtype="float32", shape=(1, 4, 6, 3), options=None, **fields):
    desc = TensorDesc(name="x", dtype=dtype, shape=shape, **fields)
    return read_inputs([str(path)], [desc], options)["x"]


def test_image_is_converted_to_the_input_layout_size_and_dtype(tmp_path):
    Image.fromarray(PIXELS).save(path := tmp_path / "x.png")
    options = ImageOptions(mean=(0.1, 0.2, 0.3), std=(0.5,))
    normalized = (PIXELS / 255 - options.mean) / 0.5
    np.testing.assert_allclose(
        read_image_input(path, shape=("n", 3, "h", "w"), options=options)[0],
        normalized.transpose(2, 0, 1),
        atol=1e-6,
    )
    np.testing.assert_array_equal(read_image_input(path, "uint8", (4, 6, 3)), PIXELS)
    quant = QuantParams(scales=[0.02])
    np.testing.assert_array_equal(
        read_image_input(path, "int8", quant=quant)[0], PIXELS.astype(int) - 128
    )
    assert (
        np.abs(
            read_image_input(path, "int8", options=options, quant=quant) * 0.02 - normalized
        ).max()
        < 0.0101
    )
    assert read_image_input(path, shape=(2, 1, 9, 7)).shape == (2, 1, 9, 7)
    cropped = read_image_input(path, "uint8", (4, 4, 3), ImageOptions(fit="crop"))
    np.testing.assert_array_equal(cropped, PIXELS[:, 1:5])
    with pytest.raises(InputError, match="not an image shape"):
        read_image_input(path, shape=(1, 5, 6, 7))


def test_exif_orientation_alpha_and_grayscale_modes(tmp_path):
    path, gray = tmp_path / "x.png", PIXELS[..., 0]
    exif = Image.Exif()
    exif[0x0112] = 6  # Rotated by 90 degrees.
    Image.fromarray(np.rot90(PIXELS)).save(path, exif=exif)
    np.testing.assert_array_equal(read_image_input(path, "uint8")[0], PIXELS)
    alpha = np.full((4, 6), 255, np.uint8)
    alpha[0] = 0
    Image.fromarray(np.dstack([PIXELS, alpha])).save(path)
    np.testing.assert_array_equal(
        read_image_input(path, "uint8")[0], np.where(alpha[..., None], PIXELS, 255)
    )
    for image in (
        Image.fromarray(gray),
        Image.fromarray(gray).convert("P"),
        Image.fromarray(gray * np.uint16(257)),
    ):
        image.save(path)
        np.testing.assert_array_equal(read_image_input(path, "uint8")[0], np.dstack([gray] * 3))


def test_pixels_wider_than_8_bits_are_scaled_or_rejected(tmp_path):
    gray = PIXELS[..., 0]
    for name, pixels in (("x.pgm", gray * np.uint16(257)), ("x.tif", np.float32(gray / 255))):
        Image.fromarray(pixels).save(tmp_path / name)
        np.testing.assert_array_equal(read_image_input(tmp_path / name, "uint8", (4, 6)), gray)
    for pixels in (np.int32(gray) * 257, np.float32(gray)):
        Image.fromarray(pixels).save(tmp_path / "x.tif")
        with pytest.raises(InputError, match="which value is white"):
            read_image_input(tmp_path / "x.tif")


def test_unnormalized_mean_is_rejected(tmp_path):
    Image.fromarray(PIXELS).save(path := tmp_path / "x.png")
    with pytest.raises(InputError, match="divide both by 255"):
        read_image_input(path, options=ImageOptions(mean=(127.5,), std=(127.5,)))


def test_corrupt_file_error_has_the_path(tmp_path):
    noise = np.random.default_rng(0).integers(0, 99, (300, 300, 3), dtype=np.uint8)
    Image.fromarray(noise).save(tmp_path / "x.png")
    np.savez_compressed(tmp_path / "x.npz", noise)
    for path in tmp_path / "x.png", tmp_path / "x.npz":
        data = path.read_bytes()
        path.write_bytes(data[:999] + bytes(99_000) + data[99_999:])
        with pytest.raises(InputError, match=f"cannot read .*{path.name}"):
            read_image_input(path)
