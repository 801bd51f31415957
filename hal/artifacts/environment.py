"""Digests of the process's environment and of the system, computed without importing a plugin."""

from __future__ import annotations

import glob
import os
import sys
import time
from contextlib import suppress
from functools import cache
from pathlib import Path

from hal.registry.discovery import list_plugins
from hal.storage.hashing import compute_digest

_DRIVER_VARIABLE_PREFIXES = (
    *("CUDA_", "CUDNN_", "CUBLAS_", "NVIDIA_", "TRT_"),
    *("HIP_", "HSA_", "MIOPEN_", "ROCM_", "ROCR_"),
    *("DNNL_", "OCL_", "ONEAPI_", "ONEDNN_", "OPENVINO_", "OV_", "ZE_"),
    *("DRI_PRIME", "GALLIUM_", "LP_", "MESA_", "VK_", "WGPU_"),
    *("ADSP_", "ASCEND_", "ORT_", "QNN_"),
    *("DYLD_", "LD_LIBRARY_PATH", "LD_PRELOAD"),
)
_IGNORED_VARIABLES = ("ORT_DISABLE_TELEMETRY", "CUDA_MODULE_LOADING")
"""Importing ONNX Runtime or PyTorch sets these, and they affect no result."""

_DEVICE_DIRECTORIES = (
    "/dev",
    "/dev/accel",
    "/dev/dri",
    "/sys/bus/pci/devices",
    "/sys/bus/usb/devices",
)
_DEVICE_DESCRIPTION_PATTERNS = (
    "/proc/driver/nvidia/gpus/*/information",
    "/proc/driver/nvidia/version",
    "/sys/class/accel/*/device/modalias",
    "/sys/class/drm/renderD*/device/modalias",
    "/sys/module/amdgpu/version",
)
_DRIVER_PATHS = (
    "/etc/ld.so.cache",  # rewritten whenever a system library is installed
    "/etc/OpenCL/vendors",
    "/etc/vulkan/icd.d",
    "/usr/local/share/vulkan/icd.d",
    "/usr/share/vulkan/icd.d",
    "~/.local/share/vulkan/icd.d",
)


def compute_environment_digest() -> str:
    """Hash the installed packages and the environment variables of drivers and plugins."""
    plugin_prefixes = (f"{plugin.name.upper().replace('-', '_')}_" for plugin in list_plugins())
    prefixes = (*_DRIVER_VARIABLE_PREFIXES, *plugin_prefixes)
    variables = sorted(
        (name, os.environ.get(name))
        for name in os.environ
        if name.startswith(prefixes) and name not in _IGNORED_VARIABLES
    )
    return compute_digest(_compute_packages_digest(tuple(sys.path)), ascii(variables))


@cache
def _compute_packages_digest(search_path: tuple[str, ...]) -> str:
    """Return a hash of the installed Python and conda packages.

    The names of metadata directories include each distribution's name and version.
    """
    distributions = {
        name
        for directory in search_path
        for name in _list_directory(directory or ".")
        if name.endswith(".dist-info")
    }
    conda_packages = _list_directory(os.path.join(sys.prefix, "conda-meta"))
    return compute_digest(ascii([sorted(distributions), conda_packages]))


def compute_system_digest() -> str:
    """Hash the attached hardware and the installed drivers.

    Only Linux exposes these as files. On other systems the digest changes once a day.
    """
    if sys.platform != "linux":
        return time.strftime("%Y-%m-%d")
    parts: list[object] = [os.uname().release, os.environ.get("PYTHONPATH")]
    parts += map(_list_directory, _DEVICE_DIRECTORIES)
    for pattern in _DEVICE_DESCRIPTION_PATTERNS:
        for path in sorted(glob.glob(pattern)):
            with suppress(OSError):
                parts.append(Path(path).read_bytes())
    for path in _DRIVER_PATHS:
        with suppress(OSError):
            status = os.stat(os.path.expanduser(path))
            parts.append((path, status.st_size, int(status.st_mtime)))
    return compute_digest(ascii(parts))


def _list_directory(directory: str) -> list[str]:
    try:
        return sorted(os.listdir(directory))
    except OSError:
        return []
