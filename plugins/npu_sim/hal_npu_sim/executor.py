"""Runs a compiled stream on the simulated machine."""

import threading
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from hal import BackendError, OptionError
from hal.plugin import Artifact, Executor, ExecutorProfile, RunContext
from hal_npu_sim.commands import WEIGHTS_FILE, Stream
from hal_npu_sim.disassembly import disassemble_stream
from hal_npu_sim.faults import FaultInjector
from hal_npu_sim.hints import FaultHints, Hints
from hal_npu_sim.machine import Machine
from hal_npu_sim.timing import simulate_profile


class NpuExecutor(Executor):
    trusted = True

    def __init__(self, artifact: Artifact) -> None:
        self._hints: Hints = artifact.hints
        self.stream = Stream.load(artifact.folder)
        if self.stream.hardware != self._hints.apply_power_mode(artifact.options.power):
            raise BackendError(
                f"the command stream targets different hardware: {self.stream.hardware}"
            )
        weights = np.fromfile(artifact.folder / WEIGHTS_FILE, np.uint8)
        self._machine = Machine(self.stream, weights)
        self._injector = FaultInjector()
        self._never_cancelled = threading.Event()
        if self._hints.dump:  # not in the compiler, because a cache hit skips it
            self._write_dump(self._hints.dump / f"partition-{artifact.folder.name}.txt")

    def _write_dump(self, path: Path) -> None:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("w", encoding="utf-8") as file:
                file.writelines(f"{line}\n" for line in disassemble_stream(self.stream))
        except OSError as error:
            raise OptionError(f"npu_sim cannot dump its stream to {path}: {error}") from error

    def run(self, inputs: Sequence[Any]) -> Sequence[Any]:
        self._injector.inject(self._hints, self._never_cancelled)
        return self._machine.run(inputs, self._never_cancelled)

    def run_with(self, inputs: Sequence[Any], context: RunContext) -> Sequence[Any]:
        cancelled = threading.Event()
        context.on_cancel(cancelled.set)
        self._injector.inject(self._merge_fault_hints(context.hints), cancelled)
        return self._machine.run(inputs, cancelled)

    def _merge_fault_hints(self, hints: Hints | None) -> FaultHints:
        """Return the compile-time fault hints, overridden by those in a run's `hints`."""
        if hints is None:
            return self._hints
        for name in sorted(hints.model_fields_set - {"config", *FaultHints.model_fields}):
            if getattr(hints, name) != getattr(self._hints, name):
                raise OptionError(f"the npu_sim hint {name!r} cannot be set per run: use compile()")
        return self._hints.model_copy(update=hints.model_dump(include=hints.model_fields_set))

    def profile(self, inputs: Sequence[Any]) -> ExecutorProfile:
        return self._profile

    @cached_property
    def _profile(self) -> ExecutorProfile:
        return simulate_profile(self.stream)

    def close(self) -> None:
        self._machine.close()
