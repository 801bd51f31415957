"""Lists the machine's adapters as devices, and detects a fork."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

from hal import BackendError
from hal.plugin import Capabilities, Device, NoDeviceError
from hal_gpu.target import FEATURES, LIMITS

FORK_ERROR_MESSAGE = (
    "this process was forked after the GPU driver had started, and the driver's threads exist "
    "only in the parent; start workers with multiprocessing's 'spawn' or 'forkserver' method"
)
_NO_DRIVER_MESSAGE = (
    "no Vulkan, Metal or Direct3D 12 adapter was found. Install your GPU's driver; on Debian and "
    "Ubuntu, `apt install mesa-vulkan-drivers` serves AMD and Intel and adds a software adapter"
)
_OPSETS = (11, 29)
_ADAPTER_TYPES = ("DiscreteGPU", "IntegratedGPU", "Unknown", "CPU")
_APIS = ("Vulkan", "Metal", "D3D12")
_LOADER_VARIABLES = ("VK_ICD_FILENAMES", "VK_DRIVER_FILES", "VK_ADD_DRIVER_FILES")

_driver_process_id: int | None = None


def is_forked() -> bool:
    """Return whether an ancestor process started the driver, which would hang in this one."""
    return _driver_process_id is not None and _driver_process_id != os.getpid()


def check_not_forked() -> None:
    """Raise `BackendError` in a process that cannot use the driver."""
    if is_forked():
        raise BackendError(f"backend 'gpu' cannot run: {FORK_ERROR_MESSAGE}")


@cache
def get_adapters() -> dict[Device, Any]:
    """Map each device to its wgpu adapter, the most powerful first."""
    adapters_by_device = describe_adapters(_enumerate_adapters()) if _may_have_driver() else {}
    if not adapters_by_device:
        raise NoDeviceError(_NO_DRIVER_MESSAGE)
    return adapters_by_device


def describe_adapters(adapters: list[Any]) -> dict[Device, Any]:
    """Map devices to `adapters`. A GPU that two APIs list uses the one first in `_APIS`."""
    adapters_by_device: dict[Device, Any] = {}
    apis: dict[tuple[int, int], str] = {}
    usable = [adapter for adapter in adapters if adapter.info["backend_type"] in _APIS]
    for adapter in sorted(usable, key=_get_sort_key):
        info = adapter.info
        api = apis.setdefault((info["vendor_id"], info["device_id"]), info["backend_type"])
        if api == info["backend_type"]:
            duplicate_count = sum(device.name == info["device"] for device in adapters_by_device)
            adapters_by_device[_create_device(adapter, duplicate_count)] = adapter
    return adapters_by_device


def _get_sort_key(adapter: Any) -> tuple[int, int]:
    adapter_type, api = adapter.info["adapter_type"], adapter.info["backend_type"]
    return _ADAPTER_TYPES.index(
        adapter_type if adapter_type in _ADAPTER_TYPES else "Unknown"
    ), _APIS.index(api)


def _create_device(adapter: Any, duplicate_count: int) -> Device:
    info = adapter.info
    details = {
        "api": info["backend_type"],
        "features": " ".join(name for name in FEATURES if name in adapter.features),
        **{name: str(adapter.limits[name]) for name in LIMITS.values()},
    }
    integrated = info["adapter_type"] == "IntegratedGPU"
    return Device(
        name=info["device"],
        vendor=info["vendor"],
        version=info["description"],
        type="gpu",
        simulated=info["adapter_type"] == "CPU",
        integrated=integrated,
        capabilities=Capabilities(
            opsets=_OPSETS,
            quantized=True,
            dynamic_shapes=False,
            symbolic_shapes=True,
            device_memory=True,
            fp16="shader-f16" in adapter.features,
            power_modes=("default", "low-power" if integrated else "high-performance"),
        ),
        details=details | ({"number": str(duplicate_count)} if duplicate_count else {}),
    )


def _may_have_driver() -> bool:
    """Search the Vulkan loader's paths, so that a machine without a driver never imports wgpu."""
    if sys.platform != "linux" or any(map(os.environ.get, _LOADER_VARIABLES)):
        return True
    roots = ["/etc", "/usr/local/etc", str(Path(sys.prefix, "etc")), str(Path(sys.prefix, "share"))]
    for name, default in (
        ("XDG_CONFIG_HOME", "~/.config"),
        ("XDG_CONFIG_DIRS", "/etc/xdg"),
        ("XDG_DATA_HOME", "~/.local/share"),
        ("XDG_DATA_DIRS", "/usr/local/share:/usr/share"),
    ):
        roots += f"{os.environ.get(name, '')}:{os.path.expanduser(default)}".split(":")
    return any(any(Path(root, "vulkan/icd.d").glob("*.json")) for root in roots if root)


def _enumerate_adapters() -> list[Any]:
    global _driver_process_id
    import wgpu
    from wgpu.backends.wgpu_native.extras import set_instance_extras

    import hal_gpu.runtime.native  # noqa: F401 (it speeds up wgpu's first calls)

    _driver_process_id = os.getpid()
    with _disable_device_select_layer():
        with suppress(RuntimeError):  # the app has started wgpu already
            set_instance_extras(backends=["Primary"])  # probing OpenGL too is slow
        return list(wgpu.gpu.enumerate_adapters_sync())


@contextmanager
def _disable_device_select_layer() -> Iterator[None]:
    """Without a desktop, Mesa's layer for choosing a display's GPU only prints errors."""
    desktop_variables = ("XDG_RUNTIME_DIR", "NODEVICE_SELECT", "MESA_VK_DEVICE_SELECT", "DRI_PRIME")
    is_headless = sys.platform == "linux" and not any(
        name in os.environ for name in desktop_variables
    )
    if is_headless:
        os.environ["NODEVICE_SELECT"] = "1"
    try:
        yield
    finally:
        if is_headless:
            del os.environ["NODEVICE_SELECT"]
