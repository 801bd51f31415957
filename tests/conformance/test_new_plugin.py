"""`hal new-plugin` generates an installable backend that passes the kit."""

import importlib
import json
import subprocess
import sys

import numpy as np
import pytest
from click.testing import CliRunner
from uv import find_uv_bin

import hal
from hal.cli import main
from tests.fakes import ROOT, parse_model


def run_new_plugin(name):
    return CliRunner().invoke(main, ["new-plugin", str(name)])


def test_the_plugin_is_small_and_computes(tmp_path, monkeypatch, register):
    assert run_new_plugin(tmp_path / "My-npu").exit_code == 0
    source = tmp_path / "My-npu" / "hal_my_npu" / "__init__.py"
    assert len(source.read_text().splitlines()) < 100
    monkeypatch.syspath_prepend(tmp_path / "My-npu")
    register(importlib.import_module("hal_my_npu"))
    layer = parse_model(
        "g (float[N, 2] x) => (float[N, 2] y) { a = MatMul(x, w) y = Relu(a) }",
        w=np.float32([[1, 2], [3, -4]]),
    )
    with hal.compile(layer, backends=["My-npu"]) as compiled:
        assert compiled.run(np.float32([[1, 1]]))["y"].tolist() == [[4, 0]]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("9lives", "not a valid plugin name"),
        ('a"b', "not a valid plugin name"),
        ("CPU", "is reserved"),
        ("existing", "already exists"),
    ],
)
def test_invalid_name_is_rejected_without_writing(name, message, tmp_path):
    (tmp_path / "existing").mkdir()
    (tmp_path / "existing" / "README.md").write_text("previous content")
    result = run_new_plugin(tmp_path / name)
    assert (result.exit_code, message in result.stderr) == (1, True)
    assert [path.read_text() for path in tmp_path.rglob("*") if path.is_file()] == [
        "previous content"
    ]


@pytest.mark.download
def test_generated_plugin_conforms_in_a_clean_environment(tmp_path):
    def run_command(*command, status=0):
        result = subprocess.run(
            list(map(str, command)), cwd=tmp_path, capture_output=True, text=True
        )
        assert result.returncode == status, result.stdout + result.stderr
        return result.stdout

    def install_packages(*requirements):
        run_command(
            find_uv_bin(), "pip", "install", "--no-sources", "--python", "env", *requirements
        )

    run_command(find_uv_bin(), "venv", "--python", sys.executable, "env")
    install_packages(f"{ROOT}[conformance]")
    hal_, pytest_, python = (
        tmp_path / "env" / "bin" / name for name in ("hal", "pytest", "python")
    )
    assert "pip install -e ./acme" in run_command(hal_, "new-plugin", "acme")
    install_packages("./acme")
    assert "1 passed" in run_command(pytest_, "acme")  # the whole kit

    kit_command = [pytest_, "--pyargs", "hal.conformance", "--hal-case", "op/Sigmoid/float*"]
    assert "9 passed, 2 skipped" in run_command(*kit_command, "--hal-backend", "acme")
    assert "--hal-backend NAME" in run_command(*kit_command, status=2)
    declined_command = [*kit_command[:-1], "op/Conv/float16", "--hal-backend", "acme"]
    assert "the backend ran nothing" in run_command(*declined_command, status=1)
    report = json.loads(run_command(hal_, "conformance", "acme", "--case", "graph/mlp", "--json"))
    assert (report["ok"], report["subject"]["plugin_version"]) == (True, "0.1.0")

    key_script = f"import hal; from hal.artifacts.compile_cache import compute_cache_key as k; print(k(hal.load({str(ROOT / 'examples/digits.onnx')!r}), hal.Options(), {{}}))"
    original_key = run_command(python, "-c", key_script)
    assert run_command(python, "-c", key_script) == original_key
    install_packages(ROOT / "examples" / "extension")
    assert run_command(python, "-c", key_script) != original_key
