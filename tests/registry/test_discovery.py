import json
import os
import subprocess
import sys

import numpy as np
import pytest

import hal
from hal.registry import discovery
from tests.fakes import CHAIN, FakePlugin, compute_chain, parse_model

GOOD = """
from hal.plugin import Backend, Device, NoDeviceError, hookimpl
HAL_API = 1
@hookimpl
def hal_devices(): return [Device(name="{name}", type="npu", simulated=True)] * {count}
@hookimpl
def hal_create_backend(device): return Backend(device)
"""
ONE = GOOD.replace("{count}", "1")
PLUGINS = {
    "twins": (GOOD.replace("{count}", "2"), None),
    "unimportable": ("import a_missing_driver", "a_missing_driver"),
    "exits": ("raise SystemExit('no license')", "no license"),
    "raises": (GOOD.replace("{count}", "(1 // 0)"), "ZeroDivisionError"),
    "misspelled": (ONE.replace("hal_devices", "hal_device"), "did you mean 'hal_devices'"),
    "argument": (ONE.replace("(device):", "(devise):"), "devise"),
    "future": (ONE.replace("= 1", "= 7"), "version 7, and this nnhal has version 1"),
    "silent": (ONE.replace("HAL_API = 1", ""), "HAL_API = 1"),
    "hookless": ("HAL_API = 1", "implements no hook"),
    "unmarked": (ONE + "def hal_map_node(op): pass", "hal_map_node is not marked"),
    "lone": (ONE.replace("* 1", "[0]"), None),
    "own_init": (ONE.replace("Backend(device)", "Backend.__new__(Backend)"), None),
    "aaa_usurper": (ONE.replace("{name}", "cpu"), "duplicate name"),
    "cpu": (ONE, "duplicate name"),
    "empty": (ONE.replace("return [", "raise NoDeviceError('install acme-driver') #"), None),
}


def test_broken_installed_plugins_are_listed_and_the_others_work(tmp_path):
    for name, (source, _) in PLUGINS.items():
        (tmp_path / f"a_{name}.py").write_text(source.replace("{name}", name))
        info = tmp_path / f"a_{name}-2.5.dist-info"
        info.mkdir()
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: a-{name}\nVersion: 2.5\n")
        (info / "entry_points.txt").write_text(f"[nnhal]\n{name} = a_{name}\n")
    process = subprocess.run(
        [sys.executable, "-m", "hal", "devices", "--json"],
        env=os.environ | {"PYTHONPATH": str(tmp_path)},
        capture_output=True,
        check=True,
    )
    plugin_infos = json.loads(process.stdout)
    plugins = {p["name"]: p for p in plugin_infos["plugins"] if p["version"] == "2.5"}
    for name, (_, error) in PLUGINS.items():
        assert error in plugins[name]["error"] if error else plugins[name]["error"] is None
    assert plugins["twins"]["backends"] == ["twins", "twins:1"]
    assert plugins["empty"]["no_device"] == "install acme-driver"
    backends = {backend["name"]: backend for backend in plugin_infos["backends"]}
    assert backends["cpu"]["device"]["version"].startswith("onnxruntime")
    assert {"twins:1", "lone", "own_init", "reference"} <= backends.keys()


def test_backends_come_best_first(register):
    register(FakePlugin("sim", simulated=True))
    register(FakePlugin("card", type="gpu"))
    names = [backend.name for backend in hal.get_backends()]
    assert names.index("card") < names.index("cpu") < names.index("sim") < names.index("reference")
    assert "cpu" not in [backend.name for backend in hal.get_backends(type="gpu")]
    hal.get_backend("card").offline_reason = "unplugged"
    assert "card" not in [backend.name for backend in hal.get_backends()]
    assert hal.get_backend("card").status == "offline"


def test_an_unknown_backend_lists_the_known_ones():
    with pytest.raises(hal.OptionError, match=r"did you mean 'cpu'.*reference"):
        hal.get_backend("cpuu")
    with pytest.raises(hal.OptionError, match="tpu"):
        hal.compile(parse_model(CHAIN), backends=["tpu", "cpu"])


def test_a_registered_plugin_runs_until_it_is_removed():
    x = np.float32([[1, -2, 3, -4]])
    with hal.register(FakePlugin()):
        compiled = hal.compile(parse_model(CHAIN), backends=["fake"])
    np.testing.assert_allclose(compiled.run(x)["y"], compute_chain(x), rtol=1e-6)
    assert "fake" not in [plugin.name for plugin in hal.get_plugins()]


@pytest.mark.parametrize(
    ("plugin", "message"), [(object(), "no hook"), (FakePlugin, "an instance")]
)
def test_a_bad_registered_plugin_warns(plugin, message):
    with pytest.warns(hal.HalWarning, match=message), hal.register(plugin, "nothing"):
        assert message in hal.get_plugins()[-1].error


def test_a_missing_first_party_backend_names_the_package_to_install(monkeypatch):
    remaining_plugins = [
        plugin for plugin in discovery.list_plugins() if plugin.name in ("cpu", "reference")
    ]
    monkeypatch.setattr(discovery, "_plugins", remaining_plugins)
    for name, plugin in ("gpu:1", "gpu"), ("cuda", "providers"):
        with pytest.raises(hal.OptionError, match=f"pip install ./plugins/{plugin}`"):
            hal.get_backend(name)


def test_an_interrupt_while_opening_devices_does_not_hide_them(register):
    interrupts = [KeyboardInterrupt()]

    class Interrupted(FakePlugin):
        @hal.plugin.hookimpl
        def hal_devices(self):
            if interrupts:
                raise interrupts.pop()
            return [self.device]

    register(Interrupted())
    with pytest.raises(KeyboardInterrupt):
        hal.get_backend("fake")
    assert hal.get_backend("fake").status == "available"
