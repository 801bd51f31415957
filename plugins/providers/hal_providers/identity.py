"""The software, hardware and settings that a provider's plans depend on, for `Device.details`."""

import ctypes
import os
import sys
from pathlib import Path

from hal_providers.catalog import Provider

_NVML_LIBRARY = "nvml.dll" if sys.platform == "win32" else "libnvidia-ml.so.1"
_NVML_TEXT_BYTES = 96  # NVML_DEVICE_NAME_V2_BUFFER_SIZE, which also holds a driver version
_NVIDIA_VARIABLES = ("NVIDIA_TF32_OVERRIDE", "CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER")


def list_runtime_distributions() -> str:
    """Return the installed builds and provider packages of ONNX Runtime, with their versions."""
    paths = (path for entry in sys.path for path in Path(entry).glob("onnxruntime*.dist-info"))
    return " ".join(sorted({path.stem for path in paths}))


def get_driver_details(provider: Provider) -> dict[str, str]:
    """Return the details of `provider`'s devices that ONNX Runtime does not report."""
    if provider.vendor != "NVIDIA":
        return {}
    variables = {name: os.environ[name] for name in _NVIDIA_VARIABLES if name in os.environ}
    return _query_nvml() | variables


def _query_nvml() -> dict[str, str]:
    """Return the driver version and GPU names. Unlike CUDA, NVML creates no device context."""
    try:
        nvml = ctypes.CDLL(_NVML_LIBRARY)
    except OSError:
        return {}
    if nvml.nvmlInit_v2():  # every function returns 0 on success
        return {}
    try:
        text = ctypes.create_string_buffer(_NVML_TEXT_BYTES)
        gpu_count, handle, gpu_names = ctypes.c_uint(), ctypes.c_void_p(), []
        nvml.nvmlSystemGetDriverVersion(text, len(text))
        driver_version = text.value.decode()
        nvml.nvmlDeviceGetCount_v2(ctypes.pointer(gpu_count))
        for index in range(gpu_count.value):
            status = nvml.nvmlDeviceGetHandleByIndex_v2(index, ctypes.pointer(handle))
            if not (status or nvml.nvmlDeviceGetName(handle, text, len(text))):
                gpu_names.append(text.value.decode())
        return {"driver": driver_version, "gpus": ", ".join(gpu_names)}
    finally:
        nvml.nvmlShutdown()
