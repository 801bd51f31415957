"""Classifies ONNX Runtime's errors. It has no codes for these cases, but quotes the driver."""

import re

from hal_providers.limits import NONEMPTY_GUARD_NAME

_DEVICE_LOST = re.compile(
    # After one of these, CUDA fails every call until the process ends.
    r"illegal memory access|illegal instruction|misaligned address|device-side assert"
    r"|unspecified launch failure|launch timed out|uncorrectable ECC"
    r"|887A000[567]"  # Direct3D: the device was removed, hung or reset
    r"|(?i:device\]?(?: is |[ _])lost)"  # WebGPU and Vulkan
    r"|SSR detected"  # Qualcomm's NPU has restarted
)
_RESOURCE_EXHAUSTED = re.compile(
    r"out[ _]?of[ _]?(?:device_|host_)?(?:memory|resources)"  # CUDA, HIP, Vulkan, OpenCL, Dawn
    r"|bad[ _]alloc|(?:failed to|cannot|could not|unable to) allocate"
    r"|(?:not enough|insufficient) memory"
    r"|_ALLOC_FAILED|_ALLOCATION_FAILURE|_MEM_ALLOC"  # cuBLAS and cuDNN, OpenCL, QNN
    r"|Available memory of \d+ is smaller"  # ONNX Runtime's arena
    r"|8007000E"  # Direct3D's E_OUTOFMEMORY
    r"|busy or unavailable|resource (?:busy|temporarily unavailable)"
    r"|No space left|Too many open files|MemoryError",
    re.IGNORECASE,
)
_EMPTY_TENSOR = re.compile(
    rf"{NONEMPTY_GUARD_NAME}|Invalid dispatch group size \([\d, ]*\b0\b|cannot be null or empty"
)


def is_empty_tensor_error(error: object) -> bool:
    """Return whether a run failed because a guard node or a WebGPU kernel got an empty tensor."""
    return bool(_EMPTY_TENSOR.search(str(error)))


def is_device_lost(error: object) -> bool:
    """Return whether an exception or log message reports a fatal driver error."""
    return bool(_DEVICE_LOST.search(str(error)))


def is_transient(error: object) -> bool:
    """Return whether an exception or log message is caused by the machine, not by the model."""
    return (
        isinstance(error, MemoryError | OSError)
        or bool(_RESOURCE_EXHAUSTED.search(str(error)))
        or is_device_lost(error)
    )
