import json

import numpy as np
import pytest

from hal import InputError, TensorDesc
from hal.tools.labels import find_top_classes, read_labels


@pytest.mark.parametrize("content", ["a\nb c\né", "\ufeffa\r\nb c \r\né\r\n\r\n", "\na\rb c\ré\r"])
def test_bom_line_endings_and_blank_lines_are_ignored(tmp_path, content):
    (tmp_path / "labels.txt").write_bytes(content.encode())
    assert read_labels(tmp_path / "labels.txt") == ["a", "b c", "é"]


def test_labels_must_match_an_output():
    results, descs = (
        {"y": np.float32([[1, 3, 2]])},
        [TensorDesc(name="y", dtype="float32", shape=(1, 3))],
    )
    for labels in (["a", "b", "c"], ["background", "a", "b", "c"]):
        assert [prediction.label for prediction in find_top_classes(results, descs, labels, 2)] == [
            "b",
            "c",
        ]
    for labels in (["a", "b"], ["title", "a", "b", "c"]):
        with pytest.raises(InputError, match=f"{len(labels)} labels"):
            find_top_classes(results, descs, labels, 2)


@pytest.mark.parametrize(
    "content",
    [["a", "b"], {"1": "b", "0": "a"}, {"id2label": {"0": "a", "1": ["b"]}, "model_type": "vit"}],
)
def test_json_labels_are_parsed_or_rejected(tmp_path, content):
    (path := tmp_path / "labels.json").write_text(json.dumps(content))
    assert read_labels(path) == ["a", "b"]
    for invalid_content, cause in (("[]", "no labels"), ('{"1": "a", "2": "b"}', 'the keys "0"')):
        path.write_text(invalid_content)
        with pytest.raises(InputError, match=cause):
            read_labels(path)
