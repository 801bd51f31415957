"""A program on a device: its pipelines, and the buffers and bind groups of the current shape."""

from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from math import ceil
from typing import Any, NamedTuple

import numpy as np
import wgpu

from hal.plugin import Array, compile_sizes
from hal_gpu.runtime.gpu import Gpu, Readback, grow_capacity
from hal_gpu.runtime.native import record_dispatches
from hal_gpu.runtime.program import Dispatch, Program, SerializedSize
from hal_gpu.runtime.weights import Weights
from hal_gpu.target import MAX_WORK_PER_SUBMIT, pad_buffer_size

_USAGE = wgpu.BufferUsage
_UNIFORM_ALIGNMENT = 256
"""The maximum that any adapter requires."""
_HEADER_WORDS = 4
"""The words of the uniform `launch` that precede `launch.words`."""
_MAX_LAUNCHES_PER_SUBMIT = 2048
"""A query set holds 4,096 timestamps, two for each launch."""


class _Launch(NamedTuple):
    """All or some of the workgroups of a dispatch."""

    dispatch: int
    pipeline: Any
    bind_group: Any
    workgroups: int


class LoadedProgram:
    """Create and use it inside a `with gpu` block."""

    def __init__(self, gpu: Gpu, program: Program, weights: Weights, threads: int = 1) -> None:
        """`threads` compile the shaders while the weights are uploaded."""
        self.gpu, self._program = gpu, program
        dispatch_by_shader = {
            dispatch.shader: dispatch for dispatch in reversed(program.dispatches)
        }
        with ThreadPoolExecutor(threads) as pool:
            compiled = pool.map(
                gpu.get_pipeline,
                program.shaders,
                [dispatch_by_shader[n] for n in sorted(dispatch_by_shader)],
            )
            constants = gpu.upload_constants(weights)
            self._pipelines = list(compiled)
        self.buffers: list[Any] = [slot.digest and constants[slot.digest] for slot in program.slots]
        sizes = program.list_sizes()
        self.sizes: dict[SerializedSize, int] = {n: n for n in sizes if isinstance(n, int)}
        """The current value of each of the program's sizes."""
        self._dynamic_sizes = [size for size in sizes if isinstance(size, str)]
        self._evaluate_sizes = compile_sizes(self._dynamic_sizes)
        word_count = max((len(dispatch.words) for dispatch in program.dispatches), default=0)
        self._launch_bytes = (
            ceil(4 * (_HEADER_WORDS + word_count) / _UNIFORM_ALIGNMENT) * _UNIFORM_ALIGNMENT
        )
        self._uniforms: Any = None
        self._bind_groups: dict[tuple[int, int], Any] = {}
        """By the indices of a dispatch and of its block in `_uniforms`."""
        self._batches: list[list[_Launch]] = [[]]
        """The launches of each submit."""
        self._has_cold_pipelines = gpu.target.software and not self.is_static
        if self.is_static:
            self.set_dimensions({})

    @property
    def is_static(self) -> bool:
        """Whether it can run without a call of `set_dimensions`."""
        return not self._dynamic_sizes

    @property
    def dispatch_indices(self) -> list[int]:
        """The dispatches that run with the current dimensions, in order."""
        return [*dict.fromkeys(launch.dispatch for batch in self._batches for launch in batch)]

    def set_dimensions(self, dimensions: Mapping[str, int]) -> None:
        """Evaluate the sizes, grow the buffers that are too small, and write the uniforms."""
        self.sizes.update(zip(self._dynamic_sizes, self._evaluate_sizes(dimensions), strict=True))
        self._grow_buffers()
        ranges = list(self._split_dispatches())
        dispatches, sizes = self._program.dispatches, self.sizes
        # A dispatch's first launch has a fixed block of uniforms, so its bind group stays valid.
        extra_blocks = count(len(dispatches))
        blocks = [next(extra_blocks) if first else index for index, first, _, _ in ranges]
        uniforms = np.zeros((next(extra_blocks), self._launch_bytes // 4), np.int64)
        if self._uniforms is None or self._uniforms.size < 4 * uniforms.size:
            self._bind_groups = {}
            self._uniforms = self.gpu.create_buffer(
                8 * uniforms.size, _USAGE.UNIFORM | _USAGE.COPY_DST
            )
        batches: list[list[_Launch]] = [[]]
        batch_work = 0.0
        for block, (index, first, workgroup_count, work) in zip(blocks, ranges, strict=True):
            if batch_work and (
                batch_work + work > MAX_WORK_PER_SUBMIT
                or len(batches[-1]) == _MAX_LAUNCHES_PER_SUBMIT
            ):
                batches.append([])
                batch_work = 0.0
            batch_work += work
            dispatch = dispatches[index]
            words = sizes[dispatch.extent], first, 0, 0, *map(sizes.__getitem__, dispatch.words)
            uniforms[block, : len(words)] = words
            if (index, block) not in self._bind_groups:
                self._bind_groups[index, block] = self._create_bind_group(dispatch, block)
            pipeline, bind_group = (
                self._pipelines[dispatch.shader][0],
                self._bind_groups[index, block],
            )
            batches[-1].append(_Launch(index, pipeline, bind_group, workgroup_count))
        self.gpu.write(self._uniforms, uniforms.astype(np.uint32))
        self._batches = batches
        if self._has_cold_pipelines:
            self._warm_idle_pipelines()

    def _warm_idle_pipelines(self) -> None:
        """Launch each shader that the first shape does not use, with an `extent` of 0.

        A software driver compiles a pipeline at its first launch, which would delay a later shape.
        """
        dispatches = self._program.dispatches
        indices_by_shader = {dispatch.shader: index for index, dispatch in enumerate(dispatches)}
        for index in self.dispatch_indices:
            indices_by_shader.pop(dispatches[index].shader, None)
        launches = [
            _Launch(n, self._pipelines[shader][0], self._create_bind_group(dispatches[n], n), 1)
            for shader, n in indices_by_shader.items()
        ]
        encoder = self.gpu.device.create_command_encoder()
        _record_pass(encoder, launches)
        self.gpu.submit(encoder)
        self._has_cold_pipelines = False

    def _grow_buffers(self) -> None:
        dispatches, limit = self._program.dispatches, self.gpu.target.tensor_bytes
        for index, (slot, buffer) in enumerate(zip(self._program.slots, self.buffers, strict=True)):
            if slot.digest:
                continue
            size = pad_buffer_size(max(map(self.sizes.__getitem__, slot.byte_sizes)))
            if buffer is None or buffer.size < size:
                self._bind_groups = {
                    key: bind_group
                    for key, bind_group in self._bind_groups.items()
                    if index not in dispatches[key[0]].reads + dispatches[key[0]].writes
                }
                capacity = grow_capacity(buffer.size if buffer else 0, size, limit)
                self.buffers[index] = self.gpu.create_buffer(capacity)

    def _split_dispatches(self) -> Iterator[tuple[int, int, int, float]]:
        """Yield the dispatch index, first workgroup, workgroup count and work of each launch."""
        sizes, max_workgroups = self.sizes, self._program.max_workgroups
        for index, dispatch in enumerate(self._program.dispatches):
            if total := sizes[dispatch.is_selected] * sizes[dispatch.workgroups]:
                work = sizes[dispatch.work]
                step = ceil(total / ceil(max(total / max_workgroups, work / MAX_WORK_PER_SUBMIT)))
                for first in range(0, total, step):
                    workgroup_count = min(step, total - first)
                    yield index, first, workgroup_count, work * workgroup_count / total

    def _create_bind_group(self, dispatch: Dispatch, block: int) -> Any:
        size = self._launch_bytes
        resources = [{"buffer": self._uniforms, "offset": block * size, "size": size}]
        resources += ({"buffer": self.buffers[slot]} for slot in dispatch.reads + dispatch.writes)
        entries = [{"binding": n, "resource": resource} for n, resource in enumerate(resources)]
        layout = self._pipelines[dispatch.shader][1]
        return self.gpu.device.create_bind_group(layout=layout, entries=entries)

    def encode(self, encoder: Any, dispatch_index: int | None = None) -> Any:
        """Record all dispatches, or one. Returns the encoder that is still to be submitted."""
        batches = self._batches
        if dispatch_index is not None:
            batches = [
                [launch]
                for batch in batches
                for launch in batch
                if launch.dispatch == dispatch_index
            ]
        for number, batch in enumerate(batches):
            if number:
                self.gpu.submit(encoder)
                encoder = self.gpu.device.create_command_encoder()
            _record_pass(encoder, batch)
        return encoder

    def measure_timestamps(self) -> Array:
        """Run, and return the device's timestamps before and after each of `dispatch_indices`."""
        timestamps = np.concatenate([self._run_timed(batch) for batch in self._batches])
        dispatch_indices = [launch.dispatch for batch in self._batches for launch in batch]
        _, first_indices, counts = np.unique(
            dispatch_indices, return_index=True, return_counts=True
        )
        return np.stack(
            [timestamps[first_indices, 0], timestamps[first_indices + counts - 1, 1]], axis=1
        )

    def _run_timed(self, batch: list[_Launch]) -> Array:
        encoder, launch_count = self.gpu.device.create_command_encoder(), len(batch)
        queries = self.gpu.device.create_query_set(type="timestamp", count=2 * launch_count)
        for index, launch in enumerate(batch):
            timestamps = {
                "query_set": queries,
                "beginning_of_pass_write_index": 2 * index,
                "end_of_pass_write_index": 2 * index + 1,
            }
            _record_pass(encoder, [launch], timestamps)
        resolved = self.gpu.create_buffer(16 * launch_count, _USAGE.QUERY_RESOLVE | _USAGE.COPY_SRC)
        encoder.resolve_query_set(queries, 0, 2 * launch_count, resolved, 0)
        return Readback(self.gpu, [(resolved, np.dtype(np.int64), (launch_count, 2))]).submit(
            encoder
        )[0]


def _record_pass(encoder: Any, launches: Sequence[_Launch], timestamps: Any = None) -> None:
    commands = encoder.begin_compute_pass(timestamp_writes=timestamps)
    record_dispatches(commands, launches)
    commands.end()
