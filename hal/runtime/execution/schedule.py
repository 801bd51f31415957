"""The steps of a run: stages, and the transfers between them. Values are held in numbered slots."""

from collections.abc import Callable, Sequence
from typing import Any

from hal.planning.routing import route_values
from hal.plugin.backend import Backend
from hal.runtime.execution.stage import Stage
from hal.runtime.execution.transfer import DeviceTransfer


class Step:
    """A task, and the slots of its inputs and outputs."""

    def __init__(
        self, task: Stage | DeviceTransfer, input_slots: list[int], output_slots: list[int]
    ) -> None:
        self.task = task
        self.input_slots = input_slots
        self.output_slots = output_slots
        self.dead_slots: list[int] = []
        """The slots that no later step reads."""


StepRunner = Callable[[Step, Sequence[Any]], Sequence[Any]]
"""Runs a step on its inputs for a program, in order to time or trace it."""


class Schedule:
    """The steps that run `stages`. The first `input_count` slots hold the inputs."""

    def __init__(
        self, stages: list[Stage], input_names: list[str], output_names: list[str]
    ) -> None:
        self.steps: list[Step] = []
        self.input_count = len(input_names)
        self._slots: dict[tuple[str, Backend | None], int] = {
            (name, None): slot for slot, name in enumerate(input_names)
        }
        """The slot of each value, by name and location. The location None is the host."""
        self._descs = {
            desc.name: desc for s in stages for desc in (*s.partition.inputs, *s.partition.outputs)
        }
        locations = _assign_locations(stages)
        *input_routes, output_routes = route_values(
            [(at, s.input_names, s.output_names) for s, at in zip(stages, locations, strict=True)],
            output_names,
            host=None,
        )
        for stage, location, routes in zip(stages, locations, input_routes, strict=True):
            for route in routes:
                self._add_transfers(*route)
            input_slots = [self._slots[name, location] for name in stage.input_names]
            output_slots = [self._allocate_slot(name, location) for name in stage.output_names]
            self.steps.append(Step(stage, input_slots, output_slots))
        for route in output_routes:
            self._add_transfers(*route)
        self.output_slots = [self._slots[name, None] for name in output_names]
        self.slot_count = len(self._slots)
        last_uses = {slot: s for s in self.steps for slot in (*s.output_slots, *s.input_slots)}
        live_slots = {*range(self.input_count), *self.output_slots}
        for slot, step in last_uses.items():
            if slot not in live_slots:
                step.dead_slots.append(slot)

    def _allocate_slot(self, name: str, location: Backend | None) -> int:
        return self._slots.setdefault((name, location), len(self._slots))

    def _add_transfers(self, name: str, source: Backend | None, target: Backend | None) -> None:
        """Add the steps that copy a value from `source` to `target`, by way of the host."""
        if source and (name, None) not in self._slots:
            download = DeviceTransfer(self._descs[name], source, is_upload=False)
            host_slot = self._allocate_slot(name, None)
            self.steps.append(Step(download, [self._slots[name, source]], [host_slot]))
        if target:
            upload = DeviceTransfer(self._descs[name], target, is_upload=True)
            device_slot = self._allocate_slot(name, target)
            self.steps.append(Step(upload, [self._slots[name, None]], [device_slot]))


def _assign_locations(stages: list[Stage]) -> list[Backend | None]:
    """Return for each stage its backend if it runs on device tensors, or None for host arrays.

    An executor with `takes_arrays` gets tensors only if it shares a value with another stage of
    its backend. It returns the type that it is given, so without inputs it returns arrays.
    """
    producers = {name: stage for stage in stages for name in stage.output_names}
    linked_stages = set()
    for stage in stages:
        for producer in map(producers.get, stage.input_names):
            if producer and producer.backend is stage.backend:
                linked_stages |= {producer, stage}

    def uses_device_tensors(stage: Stage) -> bool:
        is_linked = stage in linked_stages and bool(stage.input_names)
        has_memory = stage.backend.device.capabilities.device_memory
        return has_memory and (is_linked or not stage.executor.takes_arrays)

    return [stage.backend if uses_device_tensors(stage) else None for stage in stages]
