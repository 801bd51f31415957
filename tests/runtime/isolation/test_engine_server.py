from contextlib import closing

import hal
from hal.compilation.request import CompileRequest
from hal.ipc.channel import encode_values
from hal.registry.discovery import list_plugins
from hal.runtime.isolation.engine_server import EngineServer
from hal.runtime.isolation.worker_status import read_status
from tests.runtime.flaky_plugin import FlakyPlugin, create_rows
from tests.runtime.gated_plugin import NEG_MODEL


def test_only_a_run_that_has_to_compile_is_marked_as_preparing(register, tmp_path, monkeypatch):
    """A child that freezes while preparing does not count as hung until compile_timeout."""

    def run_and_get_change_time(row_count):
        server.run(encode_values([create_rows(1, row_count)]), 1, {"static": {"add": 1}}, None)
        return read_status(tmp_path / "status").change_time

    register(FlakyPlugin(tmp_path, "static", dynamic_shapes=False))
    for plugin in list_plugins():
        monkeypatch.setattr(plugin, "on_enter", plugin.on_enter)
    with closing(EngineServer(tmp_path / "status")) as server:
        server.open(
            CompileRequest.create(hal.load(NEG_MODEL), hal.Options(backends=["static"])), {}
        )
        first, second, repeated = map(run_and_get_change_time, (1, 2, 1))
    assert first < second == repeated
