import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

import hal
from hal.cli import main

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def run_quantize(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("samples").mkdir()
    for name in ("digits.npy", "digit.png"):
        shutil.copy(EXAMPLES / name, "samples")
    shutil.copy(EXAMPLES / "digits.onnx", ".")
    return lambda *arguments: CliRunner().invoke(
        main, ["quantize", "digits.onnx", "--samples", "samples", *arguments]
    )


def test_writes_a_model_and_prints_a_report(run_quantize):
    result = run_quantize()
    assert "on 101 samples" in result.stdout
    assert "most sensitive layer" in result.stdout
    scores = hal.compile("digits.int8.onnx").run(np.load(EXAMPLES / "digits.npy"))["probabilities"]
    assert np.mean(scores.argmax(1) == np.load(EXAMPLES / "digits_answers.npy")) > 0.95


def test_options_apply_and_the_report_is_json(run_quantize):
    result = run_quantize(
        "--output", "q.onnx", "--json", "--keep-float", "Softmax", "--max-error=.1"
    )
    report = json.loads(result.stdout)
    assert report["output"] == "q.onnx"
    assert 0 < report["error"] <= 0.1
    assert [node["type"] for node in report["float_nodes"]] == ["Softmax"]


@pytest.mark.parametrize("arguments", [(), ("--output", "digits.onnx"), ("--output", "no/q.onnx")])
def test_existing_files_are_preserved_without_a_valid_output(run_quantize, arguments):
    Path("digits.int8.onnx").write_text("previous content")
    result = run_quantize(*arguments)
    assert (result.exit_code, result.stderr.count("\n")) == (1, 1)
    assert Path("digits.int8.onnx").read_text() == "previous content"
    assert Path("digits.onnx").read_bytes() == (EXAMPLES / "digits.onnx").read_bytes()
