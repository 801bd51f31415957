import time
from types import SimpleNamespace

import pytest

from hal.registry import health
from hal.runtime.recovery import circuit_breaker


@pytest.fixture
def clock(monkeypatch):
    """A manual clock for suspensions and backoffs. Tests advance `clock.now`."""
    clock = SimpleNamespace(now=time.monotonic(), monotonic=lambda: clock.now)
    for module in (health, circuit_breaker):
        monkeypatch.setattr(module, "time", clock)
    return clock
