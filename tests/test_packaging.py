"""Installs into clean environments, as the docs say to, and runs a model outside the checkout."""

import shutil
import subprocess
import sys
import zipfile

import pytest
from uv import find_uv_bin

from tests.fakes import ROOT

pytestmark = pytest.mark.download
RUN = ["run", "digits.onnx", "--input", "digit.png", "--labels", "labels.txt", "--top", "1"]


def run_command(*command, cwd=None):
    process = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return process


@pytest.fixture
def install(tmp_path):
    """A directory with the examples and an empty environment, and a function that installs into it."""
    shutil.copytree(ROOT / "examples", tmp_path, dirs_exist_ok=True)
    run_command(find_uv_bin(), "venv", "--python", sys.executable, "env", cwd=tmp_path)
    return lambda *requirements: run_command(
        find_uv_bin(),
        "pip",
        "install",
        "--no-sources",
        "--python",
        "env",
        *requirements,
        cwd=tmp_path,
    )


def test_the_core_wheel_alone_and_then_with_all_plugins(install, tmp_path):
    run_command(find_uv_bin(), "build", "--all-packages", "--out-dir", tmp_path / "dist", cwd=ROOT)
    wheels = sorted((tmp_path / "dist").glob("*.whl"))
    for wheel in wheels:
        assert any(name.endswith("/py.typed") for name in zipfile.ZipFile(wheel).namelist())
    hal = tmp_path / "env" / "bin" / "hal"
    install(wheels[0])
    alone = run_command(hal, *RUN, cwd=tmp_path)
    assert ("seven" in alone.stdout, "Ran on reference" in alone.stdout) == (True, True)
    assert "./plugins/cpu" in alone.stderr
    install(*wheels)
    full = run_command(hal, *RUN, cwd=tmp_path)
    assert ("seven" in full.stdout, "Ran on cpu" in full.stdout, full.stderr) == (True, True, "")
    run_command(hal, "explain", "digits.onnx", "--html", "plan.html", cwd=tmp_path)
    assert "npu_sim" in run_command(hal, "devices", cwd=tmp_path).stdout


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="needs a git checkout")
def test_the_git_url(install, tmp_path):
    url = f"git+{ROOT.as_uri()}"
    install(url, f"{url}#subdirectory=plugins/cpu")
    result = run_command(tmp_path / "env" / "bin" / "hal", *RUN, cwd=tmp_path).stdout
    assert ("seven" in result, "Ran on cpu" in result) == (True, True)
