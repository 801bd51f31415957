import json

import numpy as np
import pytest
from PIL import Image

import hal
from hal.tools.images import ImageOptions
from hal.tools.quantize.samples import SampleReader

X = np.random.default_rng(0).random((6, 3, 4, 4), np.float32)


def make_desc(name="x", batch="N"):
    return hal.TensorDesc(name=name, dtype="float32", shape=(batch, 3, 4, 4))


def read_samples(source, descs=None, name="x"):
    samples = SampleReader(source, descs or [make_desc()], ImageOptions())
    concatenated = np.concatenate([feed[name] for feed in samples])
    assert samples.sample_count == len(concatenated)
    return concatenated


def generate_with_reused_buffer():
    buffer = np.empty_like(X[:1])
    for row in X:
        buffer[0] = row
        yield buffer


@pytest.mark.parametrize("batch", ["N", 1])
@pytest.mark.parametrize(
    "make_source",
    [
        lambda: X,
        lambda: X[:, None],
        lambda: X.astype(np.float64),
        lambda: list(X),
        lambda: X.tolist(),
        lambda: {"x": X},
        lambda: [{"x": row[None]} for row in X],
        lambda: [X[:2], X[2:]],
        generate_with_reused_buffer,
    ],
)
def test_every_source_type_yields_the_same_samples(make_source, batch):
    np.testing.assert_array_equal(read_samples(make_source(), [make_desc(batch=batch)]), X)


def test_a_large_batch_is_split_identically_for_all_inputs():
    large = np.tile(X, (1000, 1, 1, 1))
    feeds = list(
        SampleReader({"x": large, "y": -large}, [make_desc(), make_desc("y")], ImageOptions())
    )
    assert len(feeds) > 1
    np.testing.assert_array_equal(np.concatenate([f["x"] for f in feeds]), large)
    assert all((feed["x"] == -feed["y"]).all() for feed in feeds)


def test_a_directory_with_mixed_formats_and_unrelated_files(tmp_path):
    (tmp_path / "b é").mkdir()
    np.savez(tmp_path / "a.npz", X[:2])
    np.savez_compressed(tmp_path / "b é" / "x=1.npz", x=X[2:4], labels=[0, 1])
    np.save(tmp_path / "c.npy", X[4])
    (tmp_path / "d.JSON").write_text(json.dumps({"x": X[5:].tolist()}), encoding="utf-8-sig")
    for name in (".DS_Store", "._a.npz", "Thumbs.db", "README.md"):
        (tmp_path / name).write_text("unrelated")
    np.testing.assert_array_equal(read_samples(tmp_path), X)
    notes = SampleReader(tmp_path, [make_desc()], ImageOptions()).notes
    assert notes == ["Skipped files that are neither arrays nor images: README.md, Thumbs.db"]


def test_images_are_resized_and_normalized(tmp_path):
    Image.new("RGB", (9, 7), (255, 0, 51)).save(tmp_path / "photo.PNG")
    (feed,) = SampleReader(tmp_path, [make_desc()], ImageOptions(mean=(0.5,), std=(0.5,)))
    np.testing.assert_allclose(feed["x"][0, :, 0, 0], [1, -1, -0.6], atol=1e-6)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ([], "no samples"),
        (X[:0], "no samples"),
        (None, "not NoneType"),
        ("missing", "cannot read missing"),
        ([X, X[:, :2]], r"sample 1: .*Axis 1 must have size 3"),
        ({"z": X}, "no input 'z'"),
        ([X, X * np.nan], "sample 1: input 'x' contains NaN"),
    ],
)
def test_errors_identify_the_invalid_sample(source, message):
    with pytest.raises(hal.InputError, match=message):
        read_samples(source)


def test_inputs_must_have_equal_sample_counts():
    with pytest.raises(hal.InputError, match="6 for 'x', 2 for 'y'"):
        read_samples({"x": X, "y": X[:2]}, [make_desc(batch=1), make_desc("y", 1)])


def test_errors_identify_the_invalid_directory_or_file(tmp_path):
    (tmp_path / "notes.txt").touch()
    with pytest.raises(hal.InputError, match=r"contains no samples.*only notes\.txt"):
        read_samples(tmp_path)
    (tmp_path / "truncated.npz").write_bytes(b"PK\3\4")
    with pytest.raises(hal.InputError, match=r"truncated\.npz"):
        read_samples(tmp_path)
