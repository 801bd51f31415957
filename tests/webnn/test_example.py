import runpy
import sys
from pathlib import Path

import pytest

from tests.real_models import download_file

EXAMPLE = Path(__file__).parents[2] / "examples" / "webnn_resnet18.py"


@pytest.mark.download
def test_resnet18_labels_the_photos(test_data, monkeypatch, capsys):
    expected = {"chelsea.png": " cat", "coffee.png": "espresso", "parrot.jpg": "macaw"}
    images, weights = (
        test_data / "images",
        download_file("timm/resnet18.a1_in1k", "model.safetensors"),
    )
    args = [EXAMPLE, *(images / name for name in expected), "--weights", weights]
    monkeypatch.setattr(sys, "argv", [*map(str, args), f"--labels={images}/imagenet_labels.txt"])
    runpy.run_path(str(EXAMPLE), run_name="__main__")
    predictions = dict(line.split(":") for line in capsys.readouterr().out.splitlines()[1:])
    assert [name for name, label in expected.items() if label not in predictions[name]] == []
