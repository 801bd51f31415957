import subprocess
import sys

import pytest

from hal.registry.settings_digest import compute_settings_digest
from tests.fakes import ROOT, FakePlugin

SCALE = 1


def store_in_attribute(value):
    return FakePlugin(version=str(value))


def store_in_closure(value):
    class Backend:
        def check(self):
            return value

    class Plugin:
        def hal_create_backend(self):
            return Backend()

    return Plugin()


@pytest.mark.parametrize("create_plugin", [store_in_attribute, store_in_closure])
def test_settings_distinguish_plugins(create_plugin):
    first, same, other = (
        compute_settings_digest(create_plugin(value), __name__) for value in (1, 1, 2)
    )
    assert first == same != other


def test_a_global_counts_where_the_code_names_it(monkeypatch):
    plugins = FakePlugin(cost=lambda op: SCALE), FakePlugin()
    before = [compute_settings_digest(plugin, __name__) for plugin in plugins]
    monkeypatch.setitem(globals(), "SCALE", 2)
    after = [compute_settings_digest(plugin, __name__) for plugin in plugins]
    assert (before[0] == after[0], before[1] == after[1]) == (False, True)


@pytest.mark.usefixtures("cache_dir")
def test_another_process_shares_artifacts_only_under_equal_settings():
    script = """
import sys, hal
from tests.fakes import DIGITS, FakePlugin
hal.register(fake := FakePlugin(supported_ops=set(sys.argv[1:])))
hal.compile(DIGITS, backends="fake,cpu")
print(len(fake.graphs))
"""
    compiled = [
        int(subprocess.check_output([sys.executable, "-c", script, *supported_ops], cwd=ROOT))
        for supported_ops in (["Relu", "Neg"], ["Relu", "Neg"], ["Conv"])
    ]
    assert list(map(bool, compiled)) == [True, False, True]
