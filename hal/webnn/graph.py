"""`MLGraph`: a built and compiled graph."""

from __future__ import annotations

from collections.abc import Mapping
from itertools import combinations
from typing import Any, Self

import numpy as np

from hal.descriptors import Array, TensorDesc
from hal.errors import format_choices, format_names
from hal.graph.model import Model
from hal.planning.plan import Plan
from hal.runtime.compiled_model import CompiledModel, get_runner
from hal.webnn.dispatch import Dispatch
from hal.webnn.errors import DataError, InvalidStateError, ValidationError
from hal.webnn.state import ContextState
from hal.webnn.tensor import MLTensor, validate_tensor

_MAX_CACHED_DISPATCHES = 16
_MIN_BOUND_OUTPUT_BYTES = 1 << 20
"""Below this total size, copying outputs into the caller's arrays is faster than binding them."""


class MLGraph:
    """A graph that is ready to run in its context. Create one with `MLGraphBuilder.build`."""

    def __init__(
        self, state: ContextState, compiled: CompiledModel, onnx_names: dict[str, str]
    ) -> None:
        self._state = state
        self._compiled: CompiledModel | None = compiled
        """None after `destroy`."""
        self._onnx_names = onnx_names
        """Maps each output's name to its name in the ONNX model."""
        self._has_renamed_outputs = any(name != onnx for name, onnx in onnx_names.items())
        self._dispatch_cache: dict[object, Dispatch] = {}
        """Recent dispatches by their arguments. An application typically reuses its tensors."""
        self.inputs: dict[str, TensorDesc] = {desc.name: desc for desc in compiled.inputs}
        """The inputs that the outputs depend on, by name."""
        self.outputs: dict[str, TensorDesc] = dict(zip(onnx_names, compiled.outputs, strict=True))
        """The outputs, by name."""
        output_bytes = sum(desc.byte_size or 0 for desc in compiled.outputs)
        self._should_bind_outputs = output_bytes >= _MIN_BOUND_OUTPUT_BYTES

    @property
    def compiled(self) -> CompiledModel:
        """The underlying compiled model, for profiling, saving or streaming."""
        if self._compiled is None:
            raise InvalidStateError(f"the graph is destroyed{self._state.format_lost_suffix()}")
        return self._compiled

    @property
    def model(self) -> Model:
        """The graph as a `hal.Model`, whose `save` writes an ONNX file."""
        return get_runner(self.compiled).engine.request.model

    @property
    def plan(self) -> Plan:
        """The placement of each operator, by its label or a generated name like "conv2d_3"."""
        return self.compiled.plan

    def destroy(self) -> None:
        """Release the graph after its queued dispatches have run. Idempotent."""
        compiled, self._compiled = self._compiled, None
        if compiled is not None:
            self._dispatch_cache = {}
            self._state.timeline.run_or_submit(compiled.close)

    def _create_dispatch(
        self, cache_key: object, inputs: Mapping[str, MLTensor], outputs: Mapping[str, MLTensor]
    ) -> Dispatch:
        """Create and cache a dispatch of validated tensors. The caller holds the context's lock."""
        cache = self._dispatch_cache
        dispatch = cache[cache_key] = Dispatch(self.compiled, inputs, self._to_onnx_names(outputs))
        if len(cache) > _MAX_CACHED_DISPATCHES:
            del cache[next(iter(cache))]
        return dispatch

    def _evict_dispatches(self, tensor: object) -> None:
        cache = self._dispatch_cache
        for key, dispatch in list(cache.items()):
            if tensor in dispatch.inputs + dispatch.outputs:
                del cache[key]

    def _check_tensors(
        self, inputs: Mapping[str, MLTensor], outputs: Mapping[str, MLTensor]
    ) -> None:
        """Raise unless `inputs` and `outputs` are distinct tensors that match the graph's."""
        for role, tensors, descs in (
            ("input", inputs, self.inputs),
            ("output", outputs, self.outputs),
        ):
            is_mapping = isinstance(tensors, Mapping)
            if not is_mapping or tensors.keys() != descs.keys():
                expected = format_names(map(repr, descs))
                actual = format_names(map(repr, tensors)) if is_mapping else "no dict"
                raise ValidationError(f"the {role}s must be {expected}; got {actual}")
            for name, desc in descs.items():
                tensor = validate_tensor(f"{role} {name!r}", tensors[name], self._state)
                if tensor.constant:
                    raise ValidationError(f"{role} {name!r} is a constant tensor")
                if tensor.shape != desc.shape or tensor._storage.desc.dtype != desc.dtype:
                    raise ValidationError(f"{role} {name!r} must be {desc}, but got {tensor!r}")
        if len({*inputs.values(), *outputs.values()}) < len(inputs) + len(outputs):
            raise ValidationError("a tensor appears twice among the inputs and outputs")

    def _to_onnx_names(self, outputs: Mapping[str, Any]) -> dict[str, Any]:
        return {self._onnx_names[name]: value for name, value in outputs.items()}

    def _run_into_buffers(self, inputs: Any, buffers: Mapping[str, Array]) -> dict[str, Array]:
        """Run the graph, and return all outputs. Those in `buffers` are written to its arrays."""
        compiled = self.compiled
        self._check_output_buffers(buffers)
        if self._should_bind_outputs and len(buffers) == len(self.outputs):
            compiled.bind(inputs, self._to_onnx_names(buffers))()
            return {name: buffers[name] for name in self.outputs}
        return self._collect_outputs(compiled.run(inputs), buffers)

    def _collect_outputs(
        self, results: dict[str, Array], buffers: Mapping[str, Array]
    ) -> dict[str, Array]:
        """Return `results` under the graph's output names, copied into any matching `buffers`."""
        if self._has_renamed_outputs:
            results = dict(zip(self._onnx_names, results.values(), strict=True))
        for name, buffer in buffers.items():
            buffer[...] = results[name]
            results[name] = buffer
        return results

    def _check_output_buffers(self, buffers: Mapping[str, Array]) -> None:
        if not isinstance(buffers, dict | Mapping):
            raise DataError("outputs must be a dict of arrays by name")
        for name, buffer in buffers.items():
            if name not in self.outputs:
                choices = format_choices(name, self.outputs)
                raise DataError(f"the graph has no output {name!r}; {choices}")
            desc = self.outputs[name]
            is_writable = isinstance(buffer, np.ndarray) and buffer.flags.writeable
            if not (is_writable and buffer.shape == desc.shape and buffer.dtype == desc.dtype):
                raise DataError(f"output {name!r} needs a writable array of {desc}")
        if len(buffers) > 1 and any(
            np.shares_memory(*pair) for pair in combinations(buffers.values(), 2)
        ):
            raise DataError("two of the output arrays share memory")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.destroy()

    def __repr__(self) -> str:
        return f"<MLGraph ({', '.join(self.inputs)}) -> ({', '.join(self.outputs)})>"
