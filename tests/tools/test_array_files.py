import json

import numpy as np
import pytest

from hal import InputError, TensorDesc
from hal.tools.array_files import read_inputs, write_arrays

FLOAT_INPUT = TensorDesc(name="a", dtype="float32", shape=(2,))
INT_INPUT = TensorDesc(name="b=c", dtype="int64", shape=(1,))


def test_each_file_format_and_spec_form_supplies_two_inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("a.npy", [0.5, 1])
    np.savez("both.npz", **{"a": [0.5, 1], "b=c": [3]})
    np.savez("one.npz", [3])
    (tmp_path / "b.json").write_text("[3.0]", encoding="utf-16")
    (tmp_path / "both.JSON").write_text(
        json.dumps({"b=c": [3], "a": [0.5, 1]}), encoding="utf-8-sig"
    )
    for specs in (
        ["both.npz"],
        ["both.JSON"],
        ["a.npy", "b.json"],
        ["b.json", "a=a.npy"],
        ["b=c=one.npz", "a.npy"],
    ):
        inputs = read_inputs(specs, [FLOAT_INPUT, INT_INPUT])
        assert (inputs["a"].tolist(), inputs["b=c"].tolist(), inputs["b=c"].dtype) == (
            [0.5, 1],
            [3],
            "int64",
        )


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("x.json", "[1, 2,]", "line 1"),
        ("x.json", '{"b=c": [1.5], "a": [1, 2]}', "truncated"),
        ("x.json", '{"a": [1, 2], "a": [3, 4]}', "twice"),
        ("x.json", '{"aa": [1, 2], "b=c": [1]}', "did you mean 'a'"),
        ("x.json", "[1, 2, 3]", r"float32\[2\]"),
        ("x.npy", "", "No data"),
        ("x.npy", "1,2,3,4,5", "contains text or Python objects"),
        ("x.csv", "1,2", "not an image"),
    ],
)
def test_invalid_file_error_has_the_path_and_cause(tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        read_inputs([str(tmp_path / name)], [FLOAT_INPUT, INT_INPUT])


@pytest.mark.parametrize("name", ["x.npz", "x.json"])
def test_written_arrays_round_trip(tmp_path, name):
    descs = [FLOAT_INPUT, TensorDesc(name="file", dtype="int64", shape=("n",), sequence=True)]
    write_arrays(tmp_path / name, {"a": np.float32([0.1, 2]), "file": [np.int64([2, 3])]})
    inputs = read_inputs([str(tmp_path / name)], descs)
    np.testing.assert_equal(inputs, {"a": np.float32([0.1, 2]), "file": [[2, 3]]})
