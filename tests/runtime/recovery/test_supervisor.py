"""Device losses in this process. isolation/test_proxy_engine.py covers those in a child."""

import concurrent.futures
import threading

import numpy as np
import pytest

import hal
from hal.runtime.compiled_model import get_runner
from hal.runtime.recovery.circuit_breaker import BreakerState
from tests import fakes
from tests.fakes import CHAIN, FakePlugin, FakeTensor, compute_chain, parse_model

X = np.float32([[1, -2, 3, -4]])


class UnpluggablePlugin(FakePlugin):
    def __init__(self, name="unpluggable", supported_ops=None, **settings):
        super().__init__(name, supported_ops, on_run=self.raise_if_unplugged, **settings)
        self.is_unplugged = False

    def raise_if_unplugged(self, inputs=None):
        if self.is_unplugged:
            raise hal.DeviceLostError("unplugged")


def assert_device_lost(call, count):
    for _ in range(count):
        with pytest.raises(hal.DeviceLostError, match="unplugged"):
            call()


def create_calls(compiled):
    y = np.zeros_like(X)
    bound, stream = compiled.bind(X, y), compiled.stream()
    return {
        "run": lambda: compiled.run(X)["y"],
        "submit": lambda: compiled.submit(X).result()["y"],
        "stream": lambda: stream.run(X)["y"],
        "bind": lambda: (y.fill(0), bound(), y)[2],
    }


@pytest.mark.parametrize("interface", ["run", "submit", "stream", "bind"])
def test_the_executor_is_reopened_without_compiling(register, monkeypatch, interface):
    def bind(self, inputs, outputs):
        return lambda: np.copyto(outputs[0], self.run(inputs)[0])

    monkeypatch.setattr(fakes._Executor, "bind", bind)
    plugin, losses = register(UnpluggablePlugin()), []
    options = {"backends": ["unpluggable", "cpu"], "cache": False, "on_device_lost": losses.append}
    with hal.compile(parse_model(CHAIN), **options) as compiled:
        call = create_calls(compiled)[interface]
        for _ in range(3):  # a successful run between losses resets the count
            plugin.is_unplugged = True
            assert_device_lost(call, 2)
            assert plugin.executor_count == 0
            plugin.is_unplugged = False
            np.testing.assert_allclose(call(), compute_chain(X))
        assert compiled.plan.backends == ["unpluggable"]
    assert (len(losses), len(plugin.graphs), plugin.executor_count) == (6, 1, 0)


@pytest.mark.parametrize("backends", [["unpluggable", "cpu"], None])
def test_three_losses_in_a_row_move_the_model_to_the_other_backends(register, backends):
    plugin = register(UnpluggablePlugin(supported_ops={"Neg"} if backends else None))
    with hal.compile(parse_model(CHAIN), backends=backends, power="low-power") as compiled:
        compiled.run(X)
        plugin.is_unplugged = True
        assert_device_lost(lambda: compiled.run(X), 3)
        backend = hal.get_backend("unpluggable")
        assert backend.status == "offline"
        assert backend not in hal.get_backends()
        assert hal.get_backend("cpu").status == "available"
        with pytest.warns(
            hal.HalWarning, match="'unpluggable' is offline .*unplugged.* runs on cpu"
        ):
            np.testing.assert_allclose(compiled.run(X)["y"], compute_chain(X), rtol=1e-6)
        assert compiled.plan.backends == ["cpu"]
    backend.offline_reason = None
    assert backend.status == "available"


def test_probes_back_off_exponentially_and_never_fail_a_call(register, clock):
    plugin, losses = register(UnpluggablePlugin()), []

    def assert_runs_on(backend, elapsed_seconds):
        clock.now += elapsed_seconds
        np.testing.assert_allclose(compiled.run(X)["y"], compute_chain(X), rtol=1e-6)
        assert compiled.plan.backends == [backend]

    options = {"backends": ["unpluggable", "cpu"], "on_device_lost": losses.append}
    with hal.compile(parse_model(CHAIN), **options) as compiled:
        plugin.is_unplugged = True
        assert_device_lost(lambda: compiled.run(X), 3)
        for backoff_seconds in (0, 61, 121):
            with pytest.warns(hal.HalWarning, match="'unpluggable' is offline"):
                assert_runs_on("cpu", backoff_seconds)
        assert_runs_on("cpu", 239)
        assert (len(losses), hal.get_backend("unpluggable").status) == (5, "offline")
        plugin.is_unplugged = False
        with pytest.warns(hal.HalWarning, match="'unpluggable' is back"):
            assert_runs_on("unpluggable", 2)
        assert get_runner(compiled).supervisor.breaker.state is BreakerState.CLOSED
        assert hal.get_backend("unpluggable").status == "available"
    assert plugin.executor_count == 0


def test_an_idle_model_falls_back_after_the_suspension_has_expired(register, clock):
    plugin = register(UnpluggablePlugin())
    with hal.compile(parse_model(CHAIN), backends=["unpluggable", "cpu"]) as compiled:
        plugin.is_unplugged = True
        assert_device_lost(lambda: compiled.run(X), 3)
        clock.now += 3600
        assert hal.get_backend("unpluggable").status == "available"
        with pytest.warns(hal.HalWarning, match="now runs on cpu"):
            np.testing.assert_allclose(compiled.run(X)["y"], compute_chain(X), rtol=1e-6)


def test_every_call_retries_the_only_backend(register):
    plugin = register(UnpluggablePlugin())
    with hal.compile(parse_model(CHAIN), backends=["unpluggable"]) as compiled:
        plugin.is_unplugged = True
        with pytest.warns(hal.HalWarning, match="each call tries again"):
            assert_device_lost(lambda: compiled.run(X), 5)
        assert hal.get_backend("unpluggable").status == "offline"
        plugin.is_unplugged = False
        np.testing.assert_allclose(compiled.run(X)["y"], compute_chain(X))
        assert hal.get_backend("unpluggable").status == "available"


def test_a_loss_in_concurrent_runs_counts_once(register, monkeypatch):
    monkeypatch.setattr(fakes._Executor, "thread_safe", True)
    plugin, losses, barrier = register(UnpluggablePlugin()), [], threading.Barrier(4)
    plugin.on_run = lambda inputs: (barrier.wait(20), plugin.raise_if_unplugged())
    plugin.is_unplugged = True
    with hal.compile(
        parse_model(CHAIN), backends=["unpluggable"], on_device_lost=losses.append
    ) as compiled:
        with concurrent.futures.ThreadPoolExecutor(4) as pool:
            errors = [f.exception() for f in [pool.submit(compiled.run, X) for _ in range(4)]]
        assert all(isinstance(error, hal.DeviceLostError) for error in errors)
        assert (len(losses), hal.get_backend("unpluggable").status) == (1, "available")


def test_a_loss_in_a_transfer_counts_and_a_failing_callback_only_warns(register, monkeypatch):
    plugin = register(UnpluggablePlugin(device_memory=True))
    options = {"backends": ["unpluggable"], "on_device_lost": lambda error: 1 / 0}
    with hal.compile(parse_model(CHAIN), **options) as compiled, monkeypatch.context() as patch:
        patch.setattr(FakeTensor, "download", lambda self: plugin.raise_if_unplugged())
        plugin.is_unplugged, plugin.on_run = True, None
        with pytest.warns(hal.HalWarning, match="on_device_lost raised ZeroDivisionError"):
            assert_device_lost(lambda: compiled.run(X), 1)
        assert plugin.executor_count == 0
