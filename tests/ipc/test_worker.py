import ctypes
import importlib.util
import math
import os
import sys
import threading
import time
import warnings

import numpy as np
import pytest

import hal
from hal.ipc.worker import Worker
from tests.fakes import CHAIN, FakePlugin, compute_chain, parse_model

NOTEBOOK_CELL = """
from hal.plugin import hookimpl

class RejectingPlugin:
    @hookimpl
    def hal_validate_node(self):
        return "no"
"""


class Target:
    def __init__(self, stored=None):
        self.stored = stored

    def echo(self, value):
        return value, self.stored

    def fail(self):
        warnings.warn("child warning", hal.HalWarning, stacklevel=1)
        raise hal.InputError("invalid input")

    def crash(self):
        print("driver output", file=sys.stderr)
        ctypes.string_at(0)

    def hang(self):
        time.sleep(60)

    def get_plugin_errors(self):
        return {plugin.name: plugin.error for plugin in hal.registry.discovery.list_plugins()}


def test_results_errors_warnings_and_crashes_reach_the_caller():
    stored = np.arange(50_000.0)
    with Worker(Target, stored, quiet=True) as worker:
        small, large = np.ones((2, 0)), np.arange(3e6).reshape(3, -1)
        first, _ = worker.call("echo", [small, large, large.T, "text"])
        second, stored_copy = worker.call("echo", -large)
        for actual, expected in zip(first, [small, large, large.T, "text"], strict=True):
            np.testing.assert_array_equal(actual, expected)
        np.testing.assert_array_equal(second, -large)
        np.testing.assert_array_equal(stored_copy, stored)
        assert second.flags.writeable
        worker.send_call("echo", [large[1:], np.arange(9e6), large[0]], zero_copy=True)
        assert worker.wait_for_result(math.inf)
        zero_copy_result, _ = worker.receive_result()
        worker.call("echo", large * 0)
        np.testing.assert_equal(zero_copy_result, [large[1:], np.arange(9e6), large[0]])

        with (
            pytest.warns(hal.HalWarning, match="child warning"),
            pytest.raises(hal.InputError) as error_info,
        ):
            worker.call("fail")
        assert "in fail" in str(error_info.value.__cause__)

        with pytest.raises(hal.DeviceLostError, match=r"(?s)SIGSEGV.*driver output"):
            worker.call("crash")
        assert not worker.alive
        with pytest.raises(hal.DeviceLostError):
            worker.call("echo", 1)


def test_registered_plugins_are_copied_and_a_hung_child_is_killed(register, tmp_path, monkeypatch):
    register(FakePlugin("picklable", on_run=lambda inputs: None))
    (tmp_path / "cell.py").write_text(
        NOTEBOOK_CELL
    )  # loaded by path, under a name that no child finds
    spec = importlib.util.spec_from_file_location("tests.cell", tmp_path / "cell.py")
    monkeypatch.setitem(sys.modules, spec.name, importlib.util.module_from_spec(spec))
    spec.loader.exec_module(sys.modules[spec.name])
    register(sys.modules[spec.name].RejectingPlugin(), "by_value")
    register(FakePlugin("unpicklable")).lock = threading.Lock()
    with pytest.warns(hal.HalWarning, match="'unpicklable'.*cannot pickle"):
        worker = Worker(Target)
    errors = worker.call("get_plugin_errors")
    assert errors["picklable"] is errors["by_value"] is None
    assert "cannot be copied into a child process" in errors["unpicklable"]

    with pytest.raises(hal.DeadlineError, match="killed"):
        worker.call("hang", timeout=0.05)
    with pytest.raises(ProcessLookupError):
        os.kill(worker.pid, 0)


def test_a_python_without_memfd_can_isolate(monkeypatch):
    monkeypatch.delattr("os.memfd_create", raising=False)
    x = np.float32([[1, -2, 3, -4]]).repeat(100_000, 0)
    with hal.compile(parse_model(CHAIN), isolate=True) as compiled:
        np.testing.assert_allclose(compiled.run(x)["y"], compute_chain(x), rtol=1e-6)
