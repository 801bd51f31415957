"""Providers that need a separate virtual environment, installed as docs/providers.md describes."""

import json
import os
import platform
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator
from uv import find_uv_bin

from tests.fakes import ROOT

pytestmark = [
    pytest.mark.download,
    pytest.mark.skipif(
        (sys.platform, platform.machine()) != ("linux", "x86_64") or sys.version_info >= (3, 14),
        reason="onnxruntime-openvino and QNN's emulator have no wheel for this platform",
    ),
]


@pytest.fixture
def venv(tmp_path):
    return tmp_path / "env"


@pytest.fixture
def run_command(venv):
    """Runs a command with a new virtual environment that holds pytest."""

    def run_command(*command):
        variables = os.environ | {
            "VIRTUAL_ENV": str(venv),
            "UV_NO_SOURCES": "1",
            "PYTEST_ADDOPTS": "",
        }
        process = subprocess.run(command, cwd=ROOT, env=variables, capture_output=True, text=True)
        assert process.returncode == 0, process.stdout + process.stderr
        return process

    run_command(find_uv_bin(), "venv", "--python", sys.executable, venv)
    run_command(find_uv_bin(), "pip", "install", "pytest", "pytest-timeout")
    return run_command


def run_tests(run_command, venv, file_name):
    run_command(venv / "bin" / "pytest", Path(__file__).with_name(file_name))


def test_qnn_runs_on_the_emulator(venv, run_command):
    run_command(
        find_uv_bin(),
        "pip",
        "install",
        ".",
        "./plugins/cpu",
        "./plugins/providers",
        "onnxruntime-qnn",
    )
    run_tests(run_command, venv, "on_qnn.py")


def test_install_keeps_the_openvino_build_and_its_provider_runs(tmp_path, venv, run_command):
    def get_library_inodes():
        files = venv.glob("lib/*/site-packages/onnxruntime*/**/*.so*")
        return {file: file.stat().st_ino for file in files}

    run_command(find_uv_bin(), "pip", "install", "onnxruntime-openvino")
    original_inodes = get_library_inodes()
    page = (ROOT / "docs" / "providers.md").read_text(encoding="utf-8")
    commands = re.search(r"### With your own build.*?```sh\n(.*?)```", page, re.S)[1]
    for command in commands.splitlines():
        run_command(find_uv_bin(), *command.split())
    assert original_inodes and get_library_inodes() == original_inodes
    assert not list(venv.glob("lib/*/site-packages/onnxruntime-*.dist-info"))

    digits = shutil.copy(ROOT / "examples" / "digits.onnx", tmp_path)
    x = ROOT / "examples" / "digits.npy"
    (expected,) = ReferenceEvaluator(digits).run(None, {"image": np.load(x)})
    for backend in ("cpu", "openvino"):
        process = run_command(
            venv / "bin" / "hal", "run", digits, "--input", x, "--json", "--backends", backend
        )
        result = json.loads(process.stdout)
        assert (result["backends"], process.stderr) == ([backend], "")
        # bfloat16, OpenVINO's default on processors that have it, would exceed this tolerance.
        np.testing.assert_allclose(
            result["outputs"]["probabilities"]["values"], expected, atol=1e-5
        )
    run_tests(run_command, venv, "on_openvino.py")
