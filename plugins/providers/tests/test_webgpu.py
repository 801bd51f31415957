"""The real WebGPU provider on Mesa's software adapter, which a process must choose at its start."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest

import hal.conformance


@pytest.fixture(autouse=True)
def _software_adapter(monkeypatch):
    driver = os.environ.get("HAL_TEST_NEW_MESA")
    if not (driver and importlib.util.find_spec("onnxruntime_ep_webgpu")):
        skip_or_fail = pytest.fail if os.environ.get("HAL_REQUIRE_GPU") else pytest.skip
        skip_or_fail(
            "needs onnxruntime-ep-webgpu, and HAL_TEST_NEW_MESA to name Mesa 26.2's ICD file"
        )
    monkeypatch.setenv("VK_ICD_FILENAMES", driver)
    monkeypatch.setenv("ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER", "1")


def run_python(*arguments):
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True, timeout=300)


def test_backend_tests_pass_on_the_software_adapter():
    process = run_python("-m", "pytest", "-q", Path(__file__).with_name("on_webgpu.py"))
    assert process.returncode == 0, process.stdout + process.stderr


STATUS_SCRIPT = """
import sys, hal
hal.get_backends()
backend = hal.get_backend("webgpu")
assert not {"onnx", "onnx_ir"} & set(sys.modules)
print(backend.status, backend.offline_reason)
"""


def test_startup_imports_no_onnx_and_prints_nothing():
    process = run_python("-c", STATUS_SCRIPT)
    assert (process.stdout, process.stderr) == ("available None\n", "")


def test_backend_without_a_driver_is_offline_with_the_reason(monkeypatch, tmp_path):
    monkeypatch.setenv("VK_ICD_FILENAMES", str(tmp_path / "none.json"))
    process = run_python("-c", STATUS_SCRIPT)
    assert process.stdout.startswith("offline Failed to get a WebGPU adapter")
    assert process.stderr == ""


def test_app_may_register_the_provider_itself():
    registration_script = """
import onnxruntime, onnxruntime_ep_webgpu
onnxruntime.register_execution_provider_library("mine", onnxruntime_ep_webgpu.get_library_path())
"""
    assert run_python("-c", registration_script + STATUS_SCRIPT).stdout == "available None\n"


@pytest.mark.slow
def test_conformance_cases_pass():
    hal.conformance.check("webgpu", cases=["op/*/float32", "graph", "contract"], sample=1)


@pytest.mark.slow
def test_edge_cases_pass_or_are_declined():
    hal.conformance.check("webgpu", cases=["edge"])
