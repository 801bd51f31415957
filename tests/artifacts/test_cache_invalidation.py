"""Cached plans are invalidated when a failure, an offline device or the environment changes."""

import os
import subprocess
import sys
import warnings

import numpy as np
import onnx
import pytest

import hal
from hal.artifacts import environment
from hal.plugin import hookimpl
from hal.runtime.compiled_model import get_runner
from tests.fakes import CHAIN, ROOT, FakePlugin, compute_chain, parse_model

pytestmark = pytest.mark.usefixtures("cache_dir")
X = np.float32([[1, -2, 3, -4]])


@pytest.fixture
def model_path(tmp_path):
    onnx.save(parse_model(CHAIN), tmp_path / "model.onnx")
    return tmp_path / "model.onnx"


def run_and_get_backends(path, **options):
    with hal.compile(path, **options) as compiled:
        np.testing.assert_allclose(compiled.run(X)["y"], compute_chain(X), rtol=1e-6)
        return compiled.plan.backends


class FailingCallback:
    """A callback that raises `error` until that is set to None."""

    def __init__(self, error, result=None):
        self.error, self.result = error, result

    def __call__(self, *arguments):
        if self.error:
            raise self.error
        return self.result


@pytest.mark.parametrize("error", [MemoryError(), hal.BackendError("out of memory")], ids=repr)
@pytest.mark.parametrize("method", ["supported", "configured"])
def test_a_device_failure_while_planning_warns_and_is_not_cached(
    model_path, register, method, error
):
    register(FakePlugin())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(hal.get_backend("fake"), method, FailingCallback(error))
        with pytest.warns(hal.HalWarning, match="'fake' failed while planning"):
            assert run_and_get_backends(model_path, backends="fake,cpu") == ["cpu"]
    assert run_and_get_backends(model_path, backends="fake,cpu") == ["fake"]


@pytest.mark.parametrize("fallback", ["cpu", "static"])
def test_an_exception_in_check_is_not_cached(model_path, register, fallback):
    register(
        FakePlugin(supported_ops=(failure := FailingCallback(RuntimeError("busy"), result=True)))
    )
    register(FakePlugin("static", dynamic_shapes=False))
    assert run_and_get_backends(model_path, backends=["fake", fallback]) == [fallback]
    failure.error = None
    with hal.compile(model_path, backends=["fake", fallback]) as compiled:
        assert compiled.plan.backends == ["fake"]
        assert not get_runner(compiled).engine.compiles_per_shape


def test_an_exception_in_an_extension_is_not_cached(model_path, register):
    failure = FailingCallback(RuntimeError("busy"))

    class Validator:
        @hookimpl
        def hal_validate_node(self, backend):
            return failure() if backend.name == "fake" else None

    register(FakePlugin())
    register(Validator())
    assert run_and_get_backends(model_path, backends="fake,cpu") == ["cpu"]
    failure.error = None
    assert run_and_get_backends(model_path, backends="fake,cpu") == ["fake"]


@pytest.mark.parametrize("cause", ["offline", "check", "compile"])
def test_a_saved_plan_is_replaced_once_its_backend_recovers(model_path, register, tmp_path, cause):
    failure = FailingCallback(RuntimeError("busy"), result=True)
    register(
        FakePlugin(
            **{"check": {"supported_ops": failure}, "compile": {"on_compile": failure}}.get(
                cause, {}
            )
        )
    )
    backend = hal.get_backend("fake")
    backend.offline_reason = "unplugged" if cause == "offline" else None
    with warnings.catch_warnings(action="ignore", category=hal.HalWarning):
        with hal.compile(model_path, backends="fake,cpu") as compiled:
            compiled.save(tmp_path / "model.hal")
        assert hal.load_compiled(tmp_path / "model.hal").plan.backends == ["cpu"]
    backend.offline_reason = failure.error = None
    with pytest.warns(hal.HalWarning, match="'fake' was offline or failing"):
        assert hal.load_compiled(tmp_path / "model.hal").plan.backends == ["fake"]


@pytest.mark.parametrize(
    ("variable", "compile_count"),
    [("NVIDIA_TF32_OVERRIDE", 2), ("CUDA_VISIBLE_DEVICES", 2), ("FAKE_MODE", 2), ("OLDPWD", 1)],
)
def test_driver_and_plugin_variables_are_in_the_key(
    model_path, register, monkeypatch, variable, compile_count
):
    fake = register(FakePlugin())
    for value in ("0", "1", "0"):
        monkeypatch.setenv(variable, value)
        run_and_get_backends(model_path, backends="fake")
    assert len(fake.graphs) == compile_count


def test_installed_packages_are_in_the_key(model_path, register, monkeypatch, tmp_path):
    fake = register(FakePlugin())
    run_and_get_backends(model_path, backends="fake")
    (tmp_path / "site" / "onnxruntime_gpu-1.32.0.dist-info").mkdir(parents=True)
    monkeypatch.syspath_prepend(tmp_path / "site")
    run_and_get_backends(model_path, backends="fake")
    assert len(fake.graphs) == 2


def test_a_new_driver_of_a_backend_that_declined_everything_is_a_miss(model_path, register):
    fake = register(FakePlugin(supported_ops=lambda op: backend.device.version == "2"))
    backend = hal.get_backend("fake")
    assert run_and_get_backends(model_path, backends="fake,cpu") == ["cpu"]
    backend.device = fake.device.model_copy(update={"version": "2"})
    assert run_and_get_backends(model_path, backends="fake,cpu") == ["fake"]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux lists devices as files")
def test_the_system_digest_follows_device_nodes(tmp_path, monkeypatch):
    monkeypatch.setattr(environment, "_DEVICE_DIRECTORIES", [tmp_path])
    before = environment.compute_system_digest()
    assert environment.compute_system_digest() == before
    (tmp_path / "nvidia0").touch()
    assert environment.compute_system_digest() != before


PLUGIN_SOURCE = """
import os
from hal.plugin import hookimpl
from hal.runtime.compiled_model import get_runner
from tests.fakes import FakePlugin

HAL_API = 1

class Card(FakePlugin):
    @hookimpl
    def hal_devices(self):
        if os.environ["TEST_CARD"] == "broken":
            raise OSError("the driver is not ready")
        return [] if os.environ["TEST_CARD"] == "absent" else [self.device]

    @hookimpl
    def hal_create_backend(self, device):
        backend = super().hal_create_backend(device)
        backend.offline_reason = "resetting" if os.environ["TEST_CARD"] == "offline" else None
        return backend

plugin = Card("card")
"""
APP_SOURCE = """
import sys, numpy, hal
from hal.registry.discovery import list_plugins
from hal.artifacts import device_snapshot
device_snapshot.compute_system_digest = lambda: sys.argv[2]
compiled = hal.compile(sys.argv[1], power="low-power")
compiled.run(numpy.ones((1, 4), numpy.float32))
print(*compiled.plan.backends, any(p.name == "card" and p.is_open for p in list_plugins()))
"""


@pytest.fixture
def start_app(model_path, tmp_path):
    """Runs automatic selection in a new process that has the installed plugin `card`."""
    (metadata := tmp_path / "site" / "card-1.dist-info").mkdir(parents=True)
    (metadata / "METADATA").write_text("Name: card\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text("[nnhal]\ncard = hal_card:plugin\n")
    (metadata.parent / "hal_card.py").write_text(PLUGIN_SOURCE)

    def start_process(card_state, system_digest):
        search_path = os.pathsep.join(map(str, (metadata.parent, ROOT)))
        variables = os.environ | {"PYTHONPATH": search_path, "TEST_CARD": card_state}
        command = [sys.executable, "-c", APP_SOURCE, str(model_path), system_digest]
        backend, is_open = subprocess.check_output(command, env=variables, text=True).split()
        return backend, is_open == "True"

    return start_process


def test_plugins_are_opened_once_after_each_system_change(start_app):
    assert start_app("absent", "original") == ("cpu", True)
    assert start_app("absent", "new keyboard") == ("cpu", True)
    assert start_app("absent", "new keyboard") == ("cpu", False)
    assert start_app("present", "new card") == ("card", True)


@pytest.mark.parametrize("card_state", ["offline", "broken"])
def test_the_next_process_uses_a_device_that_has_recovered(start_app, card_state):
    assert start_app(card_state, "original") == ("cpu", True)
    assert start_app("present", "original") == ("card", True)
