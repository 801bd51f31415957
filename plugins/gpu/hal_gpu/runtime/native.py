"""All uses of wgpu-py's private members, of wgpu-native's C API and of cffi."""

import copy
import re
from collections.abc import Iterable
from typing import Any

from wgpu.backends.wgpu_native import GPUShaderModule, ffi, lib
from wgpu.backends.wgpu_native._api import libf

_BOUNDS_CHECKS = 1
"""`WGPUShaderRuntimeChecks_BoundsChecks` in wgpu.h."""


def _parse_type(text: str) -> Any:
    """Parse a C type with cffi, given only the declarations that `text` names.

    cffi parses all of wgpu's typedefs again for each C type at its first use, which would be a
    third of the time to a first result.
    """
    parser, words = copy.copy(ffi._parser), set(re.findall(r"\w+", text))
    declarations = parser._declarations.items()
    parser._declarations = {
        key: value for key, value in declarations if key.partition(" ")[2] in words
    }
    return type(parser).parse_type(parser, text)


ffi._parser.parse_type = _parse_type


class Mapping:
    """Maps one buffer for reading, repeatedly.

    wgpu-py's `map_sync` builds a callback for each call and waits through a second thread, which
    takes as long as a small model's run.
    """

    def __init__(self, device: Any, buffer: Any) -> None:
        self.buffer = buffer
        self._device = device
        self._handle = buffer._internal
        self._statuses: list[int] = []
        # The callback is a builtin, because a Python function would receive the KeyboardInterrupt
        # that is pending after a wait, and cffi would discard both it and the status. It declares
        # only the first parameter: in C's calling convention, the caller disposes of the others.
        self._callback = ffi.callback("void(WGPUMapAsyncStatus)", self._statuses.append)
        self._callback_info = ffi.new("WGPUBufferMapCallbackInfo *")
        self._callback_info.mode = lib.WGPUCallbackMode_AllowProcessEvents
        self._callback_info.callback = ffi.cast("WGPUBufferMapCallback", self._callback)

    def open(self) -> Any:
        """Wait for the queue, and return the buffer's bytes. They are valid until `close`."""
        size = self.buffer.size
        _pending_mappings.add(self)
        lib.wgpuBufferMapAsync(self._handle, lib.WGPUMapMode_Read, 0, size, self._callback_info[0])
        while not self._statuses:
            lib.wgpuDevicePoll(self._device._internal, True, ffi.NULL)
        _pending_mappings.remove(self)
        # The buffer is valid and not shared, so a failure means that the device is lost.
        if self._statuses.pop() != lib.WGPUMapAsyncStatus_Success:
            raise RuntimeError("the device was lost before its results could be read")
        return ffi.buffer(lib.wgpuBufferGetMappedRange(self._handle, 0, size), size)

    def close(self) -> None:
        """Unmap the buffer."""
        lib.wgpuBufferUnmap(self._handle)


_pending_mappings: set[Mapping] = set()
"""Keeps alive the callbacks that wgpu may still call. An interrupted wait leaves its entry."""


def create_shader_module(device: Any, source: str) -> Any:
    """Compile WGSL with bounds checks, but without wgpu's guard against infinite loops.

    Every generated loop is finite. The guard adds a 64-bit counter to each one, which keeps
    drivers from unrolling it.
    """
    code = ffi.from_buffer(source.encode())
    wgsl = ffi.new("WGPUShaderSourceWGSL *")
    wgsl.chain.sType = lib.WGPUSType_ShaderSourceWGSL
    wgsl.code.data, wgsl.code.length = code, len(code)
    descriptor = ffi.new("WGPUShaderModuleDescriptor *")
    descriptor.nextInChain = ffi.cast("WGPUChainedStruct *", wgsl)
    handle = libf.wgpuDeviceCreateShaderModuleTrusted(device._internal, descriptor, _BOUNDS_CHECKS)
    return GPUShaderModule("", handle, device)


def record_dispatches(compute_pass: Any, launches: Iterable[tuple[Any, Any, Any, int]]) -> None:
    """Record each (dispatch index, pipeline, bind group, workgroup count) into a compute pass.

    wgpu-py's methods check for an error after each call, which takes several times as long as the
    call. wgpu reports a pass's errors when its encoder finishes.
    """
    handle = compute_pass._internal
    set_pipeline = lib.wgpuComputePassEncoderSetPipeline
    set_bind_group = lib.wgpuComputePassEncoderSetBindGroup
    dispatch_workgroups = lib.wgpuComputePassEncoderDispatchWorkgroups
    for _, pipeline, bind_group, workgroup_count in launches:
        set_pipeline(handle, pipeline._internal)
        set_bind_group(handle, 0, bind_group._internal, 0, ffi.NULL)
        dispatch_workgroups(handle, workgroup_count, 1, 1)


def get_timestamp_period(queue: Any) -> float:
    """Return the duration of a timestamp tick, in seconds."""
    return float(lib.wgpuQueueGetTimestampPeriod(queue._internal)) / 1e9
