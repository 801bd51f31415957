"""Settings and fixtures for all tests, the plugins' too."""

import os
from contextlib import ExitStack
from pathlib import Path

import pytest

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")


def pytest_addoption(parser):
    parser.addoption("--download", action="store_true", help="run tests that need the network")
    parser.addoption("--slow", action="store_true", help="run tests that take long")


def pytest_collection_modifyitems(config, items):
    for item in items:
        for marker in ("download", "slow"):
            if item.get_closest_marker(marker) and not config.getoption(marker):
                item.add_marker(pytest.mark.skip(reason=f"needs --{marker}"))


@pytest.fixture(scope="session", autouse=True)
def _isolate_environment(tmp_path_factory):
    """Hides the user's cache and backend list from tests, and pytest's flags from subprocesses."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HAL_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        for name in ("HAL_BACKENDS", "HAL_CACHE_LIMIT", "PYTEST_ADDOPTS"):
            patch.delenv(name, raising=False)
        yield


@pytest.fixture
def cache_dir(tmp_path, monkeypatch):
    """An empty default cache directory for one test."""
    monkeypatch.setenv("HAL_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture(scope="session")
def test_data():
    """The directory of public test data: tflite/, images/, webnn/."""
    if not os.environ.get("HAL_TEST_DATA"):
        pytest.skip("HAL_TEST_DATA does not name the directory of public test data")
    return Path(os.environ["HAL_TEST_DATA"])


@pytest.fixture
def register():
    """Registers plugins for one test, and returns each."""
    import hal

    with ExitStack() as stack:

        def add(plugin, name=None):
            stack.enter_context(hal.register(plugin, name))
            return plugin

        yield add
