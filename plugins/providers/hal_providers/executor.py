"""Runs a session on a provider, through the cpu plugin's adapter."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any

from hal import BackendError, DeviceLostError, OptionError, UnsupportedError
from hal.plugin import Artifact, ExecutorProfile, RunContext
from hal_cpu.ort.executor import OrtExecutor
from hal_cpu.ort.session import DISABLED_OPTIMIZERS_KEY, create_session_options, ort
from hal_providers.failures import is_device_lost, is_empty_tensor_error
from hal_providers.limits import InputLimits
from hal_providers.messages import format_error
from hal_providers.target import Target, read_assignment

SMALL_NODES_FILE = "small-nodes.json"
"""For each node: whether it may compute sizes, and so may run on the host."""
INPUT_LIMITS_FILE = "input-limits.json"
DISABLED_OPTIMIZERS_FILE = "unsafe-optimisers.txt"  # format 1 fixes this spelling

_SIZE_OPERATORS = {"Gather", "Concat", "Slice", "Cast", "Unsqueeze", "Squeeze"}
"""ONNX Runtime's optimizers add these for size arithmetic, under names of their own."""


class ProviderExecutor(OrtExecutor):
    def __init__(self, target: Target, artifact: Artifact) -> None:
        if reason := target.get_offline_reason():
            raise BackendError(f"{target.provider.name} is offline: {reason}")
        self._target = target
        self._limits = InputLimits.model_validate_json(
            (artifact.folder / INPUT_LIMITS_FILE).read_bytes()
        )
        super().__init__(artifact)

    def create_session(self, session_options: Any) -> Any:
        """Create a session in which no computation falls back to the CPU."""
        disabled_optimizers = (self.artifact.folder / DISABLED_OPTIMIZERS_FILE).read_text(
            encoding="ascii"
        )
        session_options.add_session_config_entry(DISABLED_OPTIMIZERS_KEY, disabled_optimizers)
        session, fallback_nodes = self._create_assigned_session(session_options)
        if fallback_nodes:  # an optimizer may have fused nodes into one that the provider lacks
            del session  # the device may lack the memory for both sessions
            unoptimized_options = create_session_options(self.artifact.options)
            unoptimized_options.graph_optimization_level = (
                ort.GraphOptimizationLevel.ORT_DISABLE_ALL
            )
            unoptimized_options.enable_profiling = session_options.enable_profiling
            unoptimized_options.profile_file_prefix = session_options.profile_file_prefix
            session, fallback_nodes = self._create_assigned_session(unoptimized_options)
        if fallback_nodes:
            raise BackendError(
                f"{self._target.ep_name} accepted {', '.join(fallback_nodes)} in the whole model,"
                " but assigns them to the CPU in this partition. Pass them to `exclude`"
            )
        return session

    def _create_assigned_session(self, session_options: Any) -> tuple[Any, list[str]]:
        """Return a session, and the names of its nodes that fall back to the CPU."""
        artifact = self.artifact
        hints = artifact.hints.model_dump()
        (model,) = artifact.folder.glob("*.onnx")
        with self._target.lock:
            session = self._target.create_session(model, session_options, artifact.options, hints)
        small_nodes = json.loads((artifact.folder / SMALL_NODES_FILE).read_bytes())
        fallback_nodes = [
            name
            for name, op_type in read_assignment(session).host_nodes.items()
            if not small_nodes.get(name, op_type in _SIZE_OPERATORS)
        ]
        return session, fallback_nodes

    def run(
        self, inputs: Sequence[Any], run_options: Any = None, copy: bool = True
    ) -> Sequence[Any]:
        self._limits.check_inputs(inputs, self.artifact.inputs)
        try:
            return super().run(inputs, run_options, copy)
        except Exception as error:
            name = self._target.provider.name
            if is_device_lost(error):
                raise DeviceLostError(
                    f"{name} has lost its device: {format_error(error)}"
                ) from error
            if is_empty_tensor_error(error):
                raise UnsupportedError(
                    f"{name} cannot run on an empty tensor, and these inputs lead to one"
                ) from error
            raise

    def run_with(self, inputs: Sequence[Any], context: RunContext) -> Sequence[Any]:
        if context.hints is not None and context.hints.model_dump():
            raise OptionError("provider hints are fixed at compile time: pass them to compile")
        return super().run_with(inputs, context)

    def profile(self, inputs: Sequence[Any]) -> ExecutorProfile:
        self._limits.check_inputs(inputs, self.artifact.inputs)
        return super().profile(inputs)

    def bind(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        """Return None, so that the core copies the buffers in each call.

        ONNX Runtime copies a bound input to the device once, and would miss later changes.
        """


class SerialExecutor(ProviderExecutor):
    """For a provider whose sessions share one queue that only one thread may use."""

    def run(
        self, inputs: Sequence[Any], run_options: Any = None, copy: bool = True
    ) -> Sequence[Any]:
        with self._target.lock:
            return super().run(inputs, run_options, copy)

    def profile(self, inputs: Sequence[Any]) -> ExecutorProfile:
        with self._target.lock:
            return super().profile(inputs)

    def close(self) -> None:
        with self._target.lock:
            super().close()
