"""Runs an artifact, with one submit per run unless its work exceeds `MAX_WORK_PER_SUBMIT`."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from hal import BackendError, InputError, OptionError
from hal.plugin import (
    Array,
    Artifact,
    Executor,
    ExecutorProfile,
    NodeTime,
    RunContext,
    compile_sizes,
)
from hal_gpu.hints import GpuHints
from hal_gpu.runtime.gpu import Gpu, Readback, ReadbackItem
from hal_gpu.runtime.loaded import LoadedProgram
from hal_gpu.runtime.native import get_timestamp_period
from hal_gpu.runtime.program import Program
from hal_gpu.runtime.tensor import GpuTensor
from hal_gpu.target import DType, compute_buffer_size

_OutputSelection = tuple[bool, ...]
"""For each output, whether it is read back to the host."""


class GpuExecutor(Executor):
    takes_arrays = True
    trusted = True

    def __init__(self, gpu: Gpu, artifact: Artifact) -> None:
        self._gpu = gpu
        self._hints: GpuHints = artifact.hints
        self._outputs = artifact.outputs
        self._program, weights = Program.load(artifact.folder)
        self._dump_shaders(self._hints)
        with gpu:
            self._loaded = LoadedProgram(gpu, self._program, weights, artifact.options.thread_count)
        self._evaluate_guards = compile_sizes(self._program.guards)
        self._all_outputs = (True,) * len(self._outputs)
        self._no_outputs = (False,) * len(self._outputs)
        self._readbacks: dict[_OutputSelection, Readback] = {}
        self._output_types: list[tuple[DType, tuple[int, ...]]] = []
        if self._loaded.is_static:
            self._update_outputs()

    def accepts_dimensions(self, dimensions: Mapping[str, int]) -> bool:
        return min(self._evaluate_guards(dimensions), default=0) >= 0

    def set_dimensions(self, dimensions: Mapping[str, int]) -> None:
        with self._gpu:
            self._loaded.set_dimensions(dimensions)
        self._update_outputs()

    def _update_outputs(self) -> None:
        self._output_types = [
            (np.dtype(desc.dtype), tuple(self._loaded.sizes[size] for size in shape))
            for desc, shape in zip(self._outputs, self._program.output_shapes, strict=True)
        ]
        for selection, readback in self._readbacks.items():
            readback.set_items(self._list_readback_items(selection))

    def run(self, inputs: Sequence[Any]) -> Sequence[Any]:
        return self._run(inputs, self._hints)

    def run_with(self, inputs: Sequence[Any], context: RunContext) -> Sequence[Any]:
        hints = context.hints or self._hints
        if hints.tiling not in (None, self._hints.tiling):
            raise OptionError("the gpu hint 'tiling' belongs to compile(), not to a run")
        if context.hints:
            self._dump_shaders(hints)
        return self._run(inputs, hints)

    def _run(self, inputs: Sequence[Any], hints: GpuHints) -> Sequence[Any]:
        if not any(isinstance(value, GpuTensor) for value in inputs):
            return self._execute(inputs, (), self._all_outputs, hints)
        tensors = [
            GpuTensor(self._gpu, desc.model_copy(update={"shape": shape}))
            for desc, (_, shape) in zip(self._outputs, self._output_types, strict=True)
        ]
        self._execute(inputs, tensors, self._no_outputs, hints)
        return tensors

    def bind(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> Callable[[], object]:
        on_host = tuple(not isinstance(target, GpuTensor) for target in outputs)
        arrays = [target for target, is_array in zip(outputs, on_host, strict=True) if is_array]

        def run() -> None:
            results = self._execute(inputs, outputs, on_host, self._hints)
            for array, result in zip(arrays, results, strict=True):
                array[...] = result

        return run

    def _list_readback_items(self, selection: _OutputSelection) -> list[ReadbackItem]:
        """Return the selected outputs, followed by the error code."""
        buffers, error_slot = self._loaded.buffers, self._program.error_buffer
        items = [
            (buffers[slot], *output_type)
            for slot, output_type, is_read in zip(
                self._program.outputs, self._output_types, selection, strict=True
            )
            if is_read
        ]
        if error_slot is not None:
            items.append((buffers[error_slot], np.dtype(np.uint32), ()))
        return items

    def _execute(
        self,
        inputs: Sequence[Any],
        targets: Sequence[Any],
        selection: _OutputSelection,
        hints: GpuHints,
    ) -> list[Array]:
        """Run, copy results into those of `targets` that are tensors, and read back the rest."""
        program, buffers = self._program, self._loaded.buffers
        if selection not in self._readbacks:
            self._readbacks[selection] = Readback(self._gpu, self._list_readback_items(selection))
        with self._gpu as gpu:
            encoder = self._upload_inputs(inputs)
            if hints.debug:
                gpu.submit(encoder)
                self._run_stepwise(inputs)
                encoder = gpu.device.create_command_encoder()
            else:
                encoder = self._loaded.encode(encoder)
            for slot, output_type, target in zip(
                program.outputs, self._output_types, targets, strict=False
            ):
                if isinstance(target, GpuTensor):
                    size = compute_buffer_size(*output_type)
                    encoder.copy_buffer_to_buffer(buffers[slot], 0, target.get_buffer(gpu), 0, size)
            arrays = self._readbacks[selection].submit(encoder)
        if program.error_buffer is not None and (error_code := int(arrays.pop())):
            raise InputError(program.error_messages[error_code - 1])
        return arrays

    def _upload_inputs(self, inputs: Sequence[Any]) -> Any:
        """Return a new encoder, whose commands fill the input buffers and clear the error code."""
        gpu, buffers = self._gpu, self._loaded.buffers
        encoder = gpu.device.create_command_encoder()
        for slot, value in zip(self._program.inputs, inputs, strict=True):
            if isinstance(value, GpuTensor):
                source = value.get_buffer(gpu)
                encoder.copy_buffer_to_buffer(source, 0, buffers[slot], 0, source.size)
            else:
                gpu.write(buffers[slot], value)
        if self._program.error_buffer is not None:
            encoder.clear_buffer(buffers[self._program.error_buffer])
        return encoder

    def _run_stepwise(self, inputs: Sequence[Any]) -> None:
        """Run one dispatch at a time, and stop at the first that fails or produces a NaN."""
        is_nan_free = not any(np.isnan(np.asarray(value)).any() for value in inputs)
        for index in self._loaded.dispatch_indices:
            dispatch = self._program.dispatches[index]
            kernel_label = f"kernel {index} ({dispatch.kind}, for {', '.join(dispatch.nodes)})"
            items = [
                (self._loaded.buffers[slot], np.dtype(dtype), (self._loaded.sizes[count],))
                for slot, dtype, count in dispatch.floats
            ]
            try:
                with self._gpu as gpu:
                    encoder = self._loaded.encode(gpu.device.create_command_encoder(), index)
                    results = Readback(gpu, items).submit(encoder)
            except BackendError as error:
                raise type(error)(f"{kernel_label} failed: {error}") from error
            if is_nan_free and (count := sum(int(np.isnan(result).sum()) for result in results)):
                raise BackendError(f"{kernel_label} made {count:,} NaN from inputs that had none")

    def _dump_shaders(self, hints: GpuHints) -> None:
        if hints.debug or hints.dump:
            directory = hints.dump or Path("gpu_shaders")
            directory.mkdir(parents=True, exist_ok=True)
            for index, dispatch in enumerate(self._program.dispatches):
                node = re.sub(r"\W+", "_", dispatch.nodes[0], flags=re.ASCII)[-60:]
                source = self._program.shaders[dispatch.shader]
                (directory / f"{index:04}_{node}.wgsl").write_text(source, "utf-8")

    def output_shapes(self, shapes: Sequence[tuple[int, ...]]) -> Sequence[tuple[int, ...]] | None:
        return [shape for _, shape in self._output_types] if self._loaded.is_static else None

    def profile(self, inputs: Sequence[Any]) -> ExecutorProfile:
        program = self._program
        dispatches = [program.dispatches[index] for index in self._loaded.dispatch_indices]
        slots = zip(program.slots, self._loaded.buffers, strict=True)
        counters: dict[str, float | str] = {
            "kernels": len(dispatches),
            "shaders": len(program.shaders),
            "weight_bytes": sum(program.constants.values()),
            "working_bytes": sum(buffer.size for slot, buffer in slots if not slot.digest),
        }
        if "timestamp-query" not in self._gpu.target.features or not dispatches:
            return ExecutorProfile(counters=counters | {"kernel_times": "no timestamp queries"})
        self._execute(
            inputs, (), self._no_outputs, self._hints
        )  # drivers compile at the first dispatch
        with self._gpu:
            ticks = self._loaded.measure_timestamps()
            times = (ticks - ticks[0, 0]) * get_timestamp_period(self._gpu.queue)
        nodes = (
            NodeTime(
                name=dispatch.nodes[0],
                type=dispatch.kind,
                start=start,
                seconds=end - start,
                counters={"fused": ", ".join(dispatch.nodes[1:])} if dispatch.nodes[1:] else {},
            )
            for dispatch, (start, end) in zip(dispatches, times.tolist(), strict=True)
        )
        return ExecutorProfile(nodes=tuple(nodes), counters=counters)

    def close(self) -> None:
        del self._loaded, self._readbacks
