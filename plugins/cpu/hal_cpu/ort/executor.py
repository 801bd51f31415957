"""Runs an ONNX Runtime session."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from hal import InputError
from hal.plugin import Artifact, Executor, ExecutorProfile, RunContext
from hal_cpu.ort.node_names import read_node_names
from hal_cpu.ort.profiling import read_profile
from hal_cpu.ort.session import MODEL_FILE, create_session_options, open_session, ort
from hal_cpu.ort.value_conversion import is_numpy_tensor, run_session

_ndarray = np.ndarray


class OrtExecutor(Executor):
    """Runs the optimized model in an artifact. Override `create_session` for another provider."""

    thread_safe = True
    trusted = True

    def __init__(self, artifact: Artifact) -> None:
        self.artifact = artifact
        self._input_names = [desc.name for desc in artifact.inputs]
        self._output_names = [desc.name for desc in artifact.outputs]
        self._has_only_numpy_io = all(map(is_numpy_tensor, (*artifact.inputs, *artifact.outputs)))
        self._session = self.create_session(create_session_options(artifact.options))
        # The Python wrapper repeats the core's input checks, which takes 25% of a small run.
        self._native_session = self._session._sess
        self._run_options = ort.RunOptions()
        self._bindings: WeakKeyDictionary[Any, list[Any]] = WeakKeyDictionary()
        """The IOBinding of each bound call. It keeps the weights mapped, so `close` clears it."""

    def create_session(self, session_options: Any) -> Any:
        """Create a session for the artifact."""
        session_options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        session_options.add_session_config_entry("session.prepack.enable_parallel", "1")
        return open_session(
            self.artifact.folder / MODEL_FILE, session_options, ["CPUExecutionProvider"]
        )

    def run(
        self, inputs: Sequence[Any], run_options: Any = None, copy: bool = True
    ) -> Sequence[Any]:
        if not self._has_only_numpy_io:
            return run_session(self._session, self.artifact, inputs, run_options)
        feed = {}
        for index, name in enumerate(self._input_names):  # faster than dict(zip())
            feed[name] = inputs[index]
        results = self._native_session.run(
            self._output_names, feed, run_options or self._run_options
        )
        # A result is a view of the session's arena, and would keep all of it alive.
        return list(map(_ndarray.copy, results) if copy else results)

    def run_with(self, inputs: Sequence[Any], context: RunContext) -> Sequence[Any]:
        run_options = ort.RunOptions()
        context.on_cancel(lambda: setattr(run_options, "terminate", True))
        return self.run(inputs, run_options, not context.transient)

    def bind(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> Callable[[], object] | None:
        if not self._has_only_numpy_io or any(array.size == 0 for array in (*inputs, *outputs)):
            return None
        binding = self._session.io_binding()
        for bind_array, names, arrays in (
            (binding.bind_input, self._input_names, inputs),
            (binding.bind_output, self._output_names, outputs),
        ):
            for name, array in zip(names, arrays, strict=True):
                bind_array(name, "cpu", 0, array.dtype, array.shape, array.ctypes.data)
        native_bindings, run_options = [binding._iobinding], self._run_options

        def run_bound() -> None:
            try:
                self._native_session.run_with_iobinding(native_bindings[0], run_options)
            except RuntimeError:
                self._check_output_shapes(inputs, outputs)  # this also keeps the arrays alive
                raise

        self._bindings[run_bound] = native_bindings
        return run_bound

    def _check_output_shapes(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        for name, result, buffer in zip(self._output_names, self.run(inputs), outputs, strict=True):
            if result.shape != buffer.shape:
                raise InputError(
                    f"output {name!r} has shape {result.shape}, but its buffer has {buffer.shape}"
                )

    def profile(self, inputs: Sequence[Any]) -> ExecutorProfile:
        with tempfile.TemporaryDirectory() as directory:
            session_options = create_session_options(self.artifact.options)
            session_options.enable_profiling = True
            session_options.profile_file_prefix = str(Path(directory, "profile"))
            session = self.create_session(session_options)
            for _ in range(3):  # the first two runs allocate memory
                run_session(session, self.artifact, inputs, None)
            return read_profile(
                Path(session.end_profiling()), read_node_names(self.artifact.folder)
            )

    def close(self) -> None:
        for native_bindings in list(self._bindings.values()):
            native_bindings.clear()
        self._session = self._native_session = None
