"""`MLContext`: a selection of backends, which runs graphs and owns tensors."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Coroutine, Mapping, Sequence
from copy import deepcopy
from functools import cached_property
from typing import Any, NoReturn, Self

import numpy as np
from numpy.typing import ArrayLike

from hal.descriptors import Array, TensorDesc
from hal.errors import DeviceLostError, InputError
from hal.options import Options
from hal.planning.candidates import get_candidates
from hal.plugin.backend import Backend
from hal.plugin.tensor import HostTensor, Tensor
from hal.registry.discovery import get_backend
from hal.webnn.arguments import Ints
from hal.webnn.datatypes import (
    MLOperandDataType,
    convert_input_data,
    convert_output_buffer,
    copy_constant_data,
    create_descriptor,
)
from hal.webnn.devices import MLDeviceType, MLPowerPreference, resolve_compile_options
from hal.webnn.errors import DataError, ErrorPrefix, InvalidStateError, ValidationError
from hal.webnn.graph import MLGraph
from hal.webnn.limits import compute_support_limits
from hal.webnn.state import ContextState
from hal.webnn.tensor import MLTensor, validate_tensor

_MAX_INLINE_DISPATCH_SECONDS = 200e-6
"""A shorter dispatch runs in the caller's thread, because a thread handoff takes about as long."""


def create_context(
    *,
    device_type: MLDeviceType | None = None,
    power_preference: MLPowerPreference = "default",
    accelerated: bool = True,
    **options: Any,
) -> MLContext:
    """Create a context. By default, it selects backends as `hal.compile` does.

    `device_type` selects the best device of that type, with the CPU as the fallback, and raises
    `UnsupportedError` if there is none. `accelerated=False` uses only the CPU. `options` are those
    of `hal.compile`, such as `backends` and `threads`.
    """
    with ErrorPrefix("create_context"):
        return MLContext(
            resolve_compile_options(device_type, power_preference, accelerated, options)
        )


class MLContext:
    """Runs graphs and owns tensors. Create one with `create_context`. Thread-safe."""

    def __init__(self, options: Options) -> None:
        self._state = ContextState()
        self._timeline = self._state.timeline
        self._limits_cache: dict[str | None, dict[str, Any]] = {}
        self.options = options
        """The options that graphs are compiled with."""
        self.lost = self._state.lost_future
        """Resolves to an `MLContextLostInfo` when the context is destroyed or loses its device."""

    @cached_property
    def backends(self) -> list[Backend]:
        """The backends that graphs may use, in order of preference."""
        return get_candidates(self.options).backends

    @property
    def accelerated(self) -> bool:
        """Whether any of `backends` is not a CPU."""
        return any(backend.device.type != "cpu" for backend in self.backends)

    def compute(
        self, graph: MLGraph, inputs: Any = None, outputs: Mapping[str, Array] | None = None
    ) -> dict[str, Array]:
        """Run `graph` synchronously on a dict of arrays, and return a dict of all its outputs.

        An output that is in `outputs` is written into that array. The others are new arrays.
        """
        # The condition saves a call on the hot path. `_check_graph` raises the specific error.
        if type(graph) is not MLGraph or graph._state is not self._state:
            self._check_graph(graph)
        try:
            if outputs is None and not graph._has_renamed_outputs:
                return graph.compiled.run(inputs)
            return graph._run_into_buffers(inputs, {} if outputs is None else outputs)
        except (InputError, DeviceLostError) as error:
            self._raise_run_error(error)

    def compute_async(
        self, graph: MLGraph, inputs: Any = None, outputs: Mapping[str, Array] | None = None
    ) -> Coroutine[Any, Any, dict[str, Array]]:
        """Run `compute` without blocking the event loop. `inputs` are copied during the call."""
        self._check_graph(graph)
        outputs = {} if outputs is None else outputs
        graph._check_output_buffers(outputs)
        try:
            pending_run = graph.compiled.run_async(inputs)
        except (InputError, DeviceLostError) as error:
            self._raise_run_error(error)

        async def await_outputs() -> dict[str, Array]:
            try:
                return graph._collect_outputs(await pending_run, outputs)
            except (InputError, DeviceLostError) as error:
                self._raise_run_error(error)

        return await_outputs()

    def create_tensor(
        self,
        shape: Ints,
        data_type: MLOperandDataType = "float32",
        *,
        readable: bool = False,
        writable: bool = False,
    ) -> MLTensor:
        """Create a zero-filled tensor for `dispatch`, in the first backend's memory if possible."""
        with ErrorPrefix("create_tensor"):
            self._state.check_not_lost()
            storage = self._allocate_storage(create_descriptor("tensor", shape, data_type))
        tensor = MLTensor(self._state, storage, readable=bool(readable), writable=bool(writable))
        return self._state.register_resource(tensor, self._state.tensors)

    def create_constant_tensor(
        self,
        input_data: ArrayLike | bytes,
        shape: Ints | None = None,
        data_type: MLOperandDataType | None = None,
    ) -> MLTensor:
        """Copy `input_data` into a tensor that several builders can use as a constant.

        The arguments are those of `MLGraphBuilder.constant`.
        """
        with ErrorPrefix("create_constant_tensor"):
            self._state.check_not_lost()
            array = copy_constant_data(input_data, shape, data_type)
        storage = HostTensor(TensorDesc(name="tensor", dtype=array.dtype, shape=array.shape), array)
        tensor = MLTensor(self._state, storage, constant=True)
        return self._state.register_resource(tensor, self._state.tensors)

    def write_tensor(self, tensor: MLTensor, input_data: ArrayLike | bytes) -> None:
        """Queue a write of `input_data` (an array, which may be flat, or bytes) to `tensor`."""
        with ErrorPrefix("write_tensor"):
            if not validate_tensor("the tensor", tensor, self._state)._writable:
                raise ValidationError("the tensor was not created with writable=True")
            array = convert_input_data(input_data, tensor._storage.desc)
        self._timeline.wait_for_capacity()
        self._timeline.run_or_submit(self._run_task, (), (tensor,), tensor._storage.upload, array)

    def dispatch(
        self, graph: MLGraph, inputs: Mapping[str, MLTensor], outputs: Mapping[str, MLTensor]
    ) -> None:
        """Queue a run of `graph` from the `inputs` tensors into the `outputs` tensors.

        If the run fails, reading any tensor that depends on it raises the error.
        """
        try:
            dispatch = graph._dispatch_cache.get(self._create_dispatch_key(inputs, outputs))
        except (AttributeError, TypeError):  # the validation below reports the invalid argument
            dispatch = None
        if dispatch is None:
            with ErrorPrefix("dispatch"), self._state.lock:
                self._check_graph(graph)
                graph._check_tensors(inputs, outputs)
                key = self._create_dispatch_key(inputs, outputs)
                dispatch = graph._create_dispatch(key, inputs, outputs)
        timeline = self._timeline
        timeline.wait_for_capacity()
        can_run_inline = dispatch.last_run_seconds < _MAX_INLINE_DISPATCH_SECONDS
        schedule = timeline.run_or_submit if can_run_inline else timeline.submit
        schedule(self._run_task, dispatch.inputs, dispatch.outputs, dispatch)

    def read_tensor(self, tensor: MLTensor, output_data: Array | bytearray | None = None) -> Array:
        """Wait for all queued operations, and return the contents of a readable tensor.

        The result is a new array, or is written to `output_data`, which may be flat or raw bytes.
        """
        return self._timeline.run_and_wait(self._create_read_task(tensor, output_data))

    def read_tensor_async(
        self, tensor: MLTensor, output_data: Array | bytearray | None = None
    ) -> Coroutine[Any, Any, Array]:
        """Run `read_tensor` without blocking the event loop. The read is queued during the call."""
        future = self._timeline.submit(self._create_read_task(tensor, output_data))

        async def await_result() -> Array:
            return await asyncio.shield(asyncio.wrap_future(future))

        return await_result()

    def op_support_limits(self, backend: str | None = None) -> dict[str, Any]:
        """Return the data types and ranks that the backends support for each operator's operands.

        For example, `limits["conv2d"]["filter"]["data_types"]`. If `backend` is a backend's name,
        the limits are those of that backend alone.
        """
        with ErrorPrefix("op_support_limits"):
            self._state.check_not_lost()
        if backend not in self._limits_cache:
            overrides = {"backends": (get_backend(backend).name,)} if backend else {}
            options = self.options.model_copy(update=overrides)
            self._limits_cache[backend] = compute_support_limits(self._state, options)
        return deepcopy(self._limits_cache[backend])

    def destroy(self) -> None:
        """Discard queued operations, and release all graphs and tensors. Idempotent."""
        self._state.mark_lost("destroy() was called")

    def _allocate_storage(self, desc: TensorDesc) -> Tensor:
        """Allocate on the first backend if it was selected explicitly and supports `desc`."""
        if self.options.backends and not self.options.isolate:
            backend = self.backends[0]
            capabilities = backend.device.capabilities
            size = desc.byte_size or 0
            supports_dtype = not capabilities.dtypes or desc.dtype in capabilities.dtypes
            supports_size = size <= (capabilities.max_tensor_bytes or size)
            if supports_dtype and supports_size and backend.status != "offline":
                return backend.create_tensor(desc)
        return HostTensor(desc)

    def _check_graph(self, graph: object) -> None:
        if not isinstance(graph, MLGraph):
            raise ValidationError(f"the graph must be an MLGraph, not {type(graph).__name__}")
        if graph._state is not self._state:
            raise ValidationError("the graph is from another context")
        _ = graph.compiled  # raises if the graph is destroyed

    def _create_dispatch_key(
        self, inputs: Mapping[str, MLTensor], outputs: Mapping[str, MLTensor]
    ) -> object:
        """Return the cache key. It includes `self`, so a call on another context never matches."""
        return *inputs.items(), self, *outputs.items()

    def _run_task(
        self,
        inputs: Sequence[MLTensor],
        outputs: Sequence[MLTensor],
        task: Callable[..., None],
        *arrays: Array,
    ) -> None:
        """Run a write or a dispatch. No caller waits for it, so an error is stored in `outputs`."""
        stored_error = None
        for tensor in inputs:
            stored_error = stored_error or tensor._error
        if stored_error is None and self._state.lost_message is None:
            try:
                task(*arrays)
            except Exception as error:
                stored_error = error
        for tensor in outputs:
            tensor._error = stored_error
        if isinstance(stored_error, DeviceLostError):
            self._state.mark_lost(str(stored_error))

    def _create_read_task(self, tensor: MLTensor, output_data: object) -> Callable[[], Array]:
        with ErrorPrefix("read_tensor"):
            if not validate_tensor("the tensor", tensor, self._state)._readable:
                raise ValidationError("the tensor was not created with readable=True")
            storage = tensor._storage
            buffer = (
                None if output_data is None else convert_output_buffer(output_data, storage.desc)
            )

        def read_storage() -> Array:
            if tensor._is_destroyed:
                suffix = self._state.format_lost_suffix()
                raise InvalidStateError(f"the tensor was destroyed before it was read{suffix}")
            if tensor._error:
                raise tensor._error
            try:
                if buffer is None:
                    return storage.numpy()
                buffer[...] = np.asarray(storage).reshape(buffer.shape)
            except DeviceLostError as error:
                self._raise_run_error(error)
            return buffer

        return read_storage

    def _raise_run_error(self, error: InputError | DeviceLostError) -> NoReturn:
        """Mark the context lost and re-raise a DeviceLostError, or convert to a DataError."""
        if isinstance(error, DeviceLostError):
            self._state.mark_lost(str(error))
            raise error
        raise DataError(f"compute: {error}") from error

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.destroy()

    def __repr__(self) -> str:
        return f"<MLContext on {', '.join(self.options.backends or ['the default backends'])}>"
