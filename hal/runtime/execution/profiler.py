"""Times the steps of a run, for `CompiledModel.profile`."""

import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from statistics import median
from typing import Any

from hal.errors import OptionError
from hal.planning.plan import HOST
from hal.plugin.executor import ExecutorProfile
from hal.runtime.execution.schedule import Step, StepRunner
from hal.runtime.execution.stage import InputsDeclinedError, Stage
from hal.runtime.profiling import PartitionTime, Profile, TransferTime


def profile_runs(run_model: Callable[[StepRunner], object], run_count: int) -> Profile:
    """Time each step of `run_count` calls of `run_model`, which takes the runner for its steps.

    A warm-up run comes first, in which each executor reports its own node times and counters.
    """
    if run_count < 1:
        raise OptionError(f"runs must be at least 1, not {run_count}")
    executor_profiles: dict[Step, ExecutorProfile] = {}
    byte_counts: dict[Step, int] = {}
    step_seconds: dict[Step, list[float]] = defaultdict(list)

    def profile_step(step: Step, inputs: Sequence[Any]) -> Sequence[Any]:
        outputs, task = step.task.run(inputs), step.task
        if isinstance(task, Stage):
            executor_profiles[step] = task.call(task.executor.profile, inputs) or ExecutorProfile()
        else:
            byte_counts[step] = (inputs if task.is_upload else outputs)[0].nbytes
        return outputs

    def time_step(step: Step, inputs: Sequence[Any]) -> Sequence[Any]:
        start_time = time.perf_counter()
        try:
            outputs = step.task.run(inputs)
        except InputsDeclinedError:
            step_seconds.clear()  # the run restarts with the steps of a fallback program
            raise
        step_seconds[step].append(time.perf_counter() - start_time)
        return outputs

    run_model(profile_step)
    run_seconds = []
    for _ in range(run_count):
        start_time = time.perf_counter()
        run_model(time_step)
        run_seconds.append(time.perf_counter() - start_time)
    partitions: list[PartitionTime] = []
    transfers, offset = [], 0.0
    for step, samples in step_seconds.items():
        task = step.task
        fields: dict[str, Any] = {"start": offset, "seconds": median(samples)}
        offset += fields["seconds"]
        if isinstance(task, Stage):
            fields.update(executor_profiles.get(step, ()))
            index = len(partitions)
            partitions.append(PartitionTime(index=index, backend=task.backend.name, **fields))
        else:
            target, size = task.backend.name if task.is_upload else HOST, byte_counts.get(step, 0)
            transfers.append(
                TransferTime(value=task.desc.name, target=target, bytes=size, **fields)
            )
    seconds = max(median(run_seconds), offset)
    return Profile(seconds=seconds, partitions=partitions, transfers=transfers)
