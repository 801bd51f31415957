"""The interface that runs an artifact."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

from hal.descriptors import FrozenModel


class RunContext:
    """The hints, timeout and cancellation state of one run."""

    def __init__(
        self, hints: Mapping[str, Any] | None = None, timeout: float | None = None
    ) -> None:
        self.all_hints = dict(hints or {})
        """The validated hints of this run, by the name of the backend or plugin."""
        self.hints: Any = None
        """The running backend's hints, if the app gave some for this run."""
        self.timeout = timeout
        """The app's timeout in seconds, for a driver that accepts one."""
        self.transient = False
        """Whether the outputs are copied at once, so that they may be views of a memory pool."""
        self.cancelled = False
        self._lock = threading.Lock()
        self._cancel_callback: Callable[[], object] | None = None

    def on_cancel(self, stop: Callable[[], object] | None) -> None:
        """Set the one callback, which any thread may call when the run is cancelled."""
        with self._lock:
            self._cancel_callback = stop
            if stop and self.cancelled:
                stop()

    def cancel(self) -> None:
        """Ask the run to stop."""
        with self._lock:
            self.cancelled = True
            if self._cancel_callback:
                self._cancel_callback()


class NodeTime(FrozenModel, defer_build=True):
    """The time of one node or kernel. `start` counts from the start of the executor's run."""

    name: str
    type: str = ""
    start: float = 0.0
    seconds: float
    call_count: int = 1
    """How often the node ran, as in a loop's body. `seconds` is the sum over all calls."""
    counters: dict[str, float | str] = {}


class ExecutorProfile(FrozenModel, defer_build=True):
    """The node times and counters that a backend reports for one run."""

    nodes: tuple[NodeTime, ...] = ()
    counters: dict[str, float | str] = {}
    simulated: bool = False
    """The times and counters come from a model of the hardware, not from a clock."""


class Executor:
    """Runs one compiled partition. Only `run` is required."""

    thread_safe: ClassVar[bool] = False
    """If false, the core calls it from one thread at a time."""
    trusted: ClassVar[bool] = False
    """If false, the core gives `run` copies of its inputs, and checks and copies its outputs.

    Set it once the conformance kit passes: the kit runs every executor without that guard.
    """
    takes_arrays: ClassVar[bool] = False
    """With `device_memory`: given only arrays, `run` returns arrays, with fewer copies."""

    def run(self, inputs: Sequence[Any]) -> Sequence[Any]:
        """Return new output arrays in the graph's order, without modifying `inputs`.

        Inputs are contiguous and of the right type. A backend with `device_memory` takes and
        returns its `Tensor`s. Raise `DeviceLostError` if the device is lost. Raise
        `UnsupportedError` to decline these inputs: the core then runs the call on other backends.
        """
        raise NotImplementedError

    def run_with(self, inputs: Sequence[Any], context: RunContext) -> Sequence[Any]:
        """Like `run`, for a run that has hints or can be cancelled."""
        if not self.thread_safe:  # else `cancel` would stop other callers' runs too
            context.on_cancel(self.cancel)
        return self.run(inputs)

    def bind(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> Callable[[], object] | None:
        """Return a call that reads `inputs` and writes `outputs`, or None to let the core copy.

        Both hold contiguous arrays that do not overlap, or with `device_memory` also `Tensor`s.
        """
        return None

    def accepts_dimensions(self, dimensions: Mapping[str, int]) -> bool:
        """With `symbolic_shapes`: return whether the artifact runs for these values of the symbols.

        If not, the core compiles for those input shapes. A run may be in progress during the call.
        """
        return True

    def set_dimensions(self, dimensions: Mapping[str, int]) -> None:
        """With `symbolic_shapes`: set the symbols' values for the calls that follow.

        The core calls it when the values change, and never concurrently with a run.
        """

    def input_ranges(self) -> Mapping[str, Mapping[int, tuple[int, int]]]:
        """Return the limits of dynamic dimensions, as {input: {axis: (minimum, maximum)}}."""
        return {}

    def output_shapes(self, shapes: Sequence[tuple[int, ...]]) -> Sequence[tuple[int, ...]] | None:
        """Return the output shapes for the input `shapes`, or None if only a run can tell."""
        return None

    def profile(self, inputs: Sequence[Any]) -> ExecutorProfile | None:
        """Run once and report times and counters, if the backend has any."""
        return None

    def cancel(self) -> None:
        """Stop the run in progress, if the device can. Called from another thread."""

    def close(self) -> None:
        """Free the executor's resources. No run is in progress, and none follows."""
