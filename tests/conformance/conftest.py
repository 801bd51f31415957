import pytest


class InProcessWorker:
    """Replaces the worker process, which takes a second to start, in tests that do not need it."""

    alive = True

    def __init__(self, factory, *arguments, **settings):
        self.harness = factory(*arguments)

    def call(self, method, *arguments, timeout):
        return getattr(self.harness, method)(*arguments)

    def close(self):
        pass


@pytest.fixture
def in_process(monkeypatch):
    monkeypatch.setattr("hal.conformance.harness_client.Worker", InProcessWorker)
    monkeypatch.setattr("hal.plugin.Executor.trusted", False)  # Undoes what the harness sets.
