"""A backend whose runs a test can block, and helpers for tests of concurrent code."""

import threading
import time

from tests.fakes import FakePlugin, parse_model

NEG_MODEL = parse_model("neg (float[N, 4] x) => (float[N, 4] y) { y = Neg(x) }").SerializeToString()


def wait_until(predicate, timeout=20):
    deadline = time.monotonic() + timeout
    while not predicate():
        assert time.monotonic() < deadline, f"the predicate was still false after {timeout} s"
        time.sleep(0.005)


class GatedPlugin(FakePlugin):
    """Records each run's first input, and blocks runs between `occupy_device` and `release`."""

    def __init__(self, name="gate", **settings):
        super().__init__(name, on_run=self._wait_for_release, **settings)
        self.recorded_inputs, self._released = [], threading.Event()
        self._released.set()

    def _wait_for_release(self, inputs):
        self.recorded_inputs.append(inputs[0].copy())
        assert self._released.wait(30)

    def occupy_device(self, compiled, inputs, **settings):
        """Submit a request, wait until it blocks in the backend, and return its future."""
        self._released.clear()
        self.recorded_inputs.clear()
        future = compiled.submit(inputs, **settings)
        wait_until(lambda: self.recorded_inputs)
        self.recorded_inputs.clear()
        return future

    def release(self):
        self._released.set()

    @property
    def run_order(self):
        """The first element of each run's input."""
        return [int(x.flat[0]) for x in self.recorded_inputs]
