"""Finds the providers that are built in or installed as packages, without starting them."""

from __future__ import annotations

import sys
from importlib import import_module
from pathlib import Path
from typing import Any, Final

from hal.plugin import Capabilities, Device, NoDeviceError
from hal_cpu.ort.session import get_max_opset, native, ort
from hal_providers.catalog import EXCLUDED_PROVIDERS, Provider, get_provider
from hal_providers.identity import get_driver_details, list_runtime_distributions
from hal_providers.messages import capture_stderr, format_error
from hal_providers.target import Target

_PACKAGES = ("onnxruntime_ep_*/__init__.py", "onnxruntime_qnn/__init__.py")
_BASIC_RENDER_DRIVER = (0x1414, 0x8C)  # Windows' software adapter, by vendor and device
_POWER_MODES: Final = ("default", "high-performance", "low-power")
_DEVICE_TYPE_ORDER = ("gpu", "npu", "other", "cpu")


def find_targets() -> list[Target]:
    """Return the devices of all providers, GPUs first. Raise `NoDeviceError` if there is none."""
    if not hasattr(ort.InferenceSession, "get_provider_graph_assignment_info"):
        raise NoDeviceError(
            f"onnxruntime {ort.__version__} does not report which nodes a provider runs: "
            "upgrade to 1.24 or later. For an AMD GPU, use a build with the MIGraphX provider, "
            "which replaced the ROCm provider in 1.23"
        )
    built_in = ort.get_available_providers()
    packages, targets = _list_packages(), []
    for package in packages:
        try:
            _register_package(package)
        except Exception as error:
            provider = Provider(package.removeprefix("onnxruntime_").removeprefix("ep_"))
            reason = f"{package} does not load: {format_error(error)}"
            targets.append(Target("", provider, Device(name=package), failure=reason))
    # A name such as "OpenVINOExecutionProvider.AUTO" selects among devices, and is not a device.
    ep_devices = [
        d
        for d in ort.get_ep_devices()
        if d.ep_name not in EXCLUDED_PROVIDERS and "." not in d.ep_name
    ]
    targets += (
        _create_listed_target(d) for d in ep_devices if d.device.metadata.get("is_virtual") != "1"
    )
    for name in built_in:
        if name not in EXCLUDED_PROVIDERS and all(target.ep_name != name for target in targets):
            targets += _create_built_in_targets(name)
    if not targets:
        raise NoDeviceError(_explain_missing_providers(packages))
    targets.sort(
        key=lambda t: (
            t.device.simulated,
            _DEVICE_TYPE_ORDER.index(t.device.type),
            t.device.integrated,
        )
    )
    first_targets = {target.ep_name: target for target in reversed(targets)}
    return [
        t for t in targets if not t.provider.selects_own_device or first_targets[t.ep_name] is t
    ]


def _list_packages() -> list[str]:
    files = (
        file for entry in sys.path for pattern in _PACKAGES for file in Path(entry).glob(pattern)
    )
    return sorted({file.parent.name for file in files})


def _register_package(package: str) -> None:
    """Register the library of a provider package, unless that provider is already available."""
    module = import_module(package)
    name = module.get_ep_names()[0]  # some providers take the name that they are registered under
    if all(device.ep_name != name for device in ort.get_ep_devices()):
        try:
            with capture_stderr():
                ort.register_execution_provider_library(name, module.get_library_path())
        except Exception as error:
            if "already registered" not in str(error):
                raise


def _create_listed_target(ep_device: Any) -> Target:
    provider, hardware = get_provider(ep_device.ep_name), ep_device.device
    metadata = {**hardware.metadata, **ep_device.ep_options, **ep_device.ep_metadata}
    metadata.pop("library_path", None)  # the install path must not affect the cache key
    device_type = hardware.type.name.lower()
    is_emulated = device_type == "cpu" and provider.emulated_on_cpu
    simulated = is_emulated or (hardware.vendor_id, hardware.device_id) == _BASIC_RENDER_DRIVER
    name = (
        f"{hardware.vendor} {device_type.upper()} {hardware.vendor_id:04x}:{hardware.device_id:04x}"
    )
    description = metadata.get("Description") or metadata.get("cuda_device_name") or name.strip()
    device = _create_device(
        provider,
        provider.type if is_emulated else device_type,
        name="emulated on the CPU" if is_emulated else description,
        vendor=hardware.vendor or ep_device.ep_vendor,
        version=f"{ep_device.ep_name} {metadata.pop('version', '')}".strip(),
        simulated=simulated,
        integrated=metadata.get("Discrete") == "0",
        details=metadata,
    )
    return Target(ep_device.ep_name, provider, device, ep_device)


def _create_built_in_targets(ep_name: str) -> list[Target]:
    """Return a target for each device of the built-in provider `ep_name`.

    Most built-in providers have one default device, and detect it only when they start.
    """
    provider = get_provider(ep_name)
    fields: dict[str, Any] = {"vendor": provider.vendor, "version": ep_name}
    if provider.name != "openvino":
        return [
            Target(
                ep_name, provider, _create_device(provider, provider.type, name="default", **fields)
            )
        ]
    targets = []
    for name in native.get_available_openvino_device_ids():  # "CPU", "GPU.1", "NPU"
        device_type = name[:3].lower()
        device = _create_device(
            provider,
            device_type if device_type in _DEVICE_TYPE_ORDER else "other",
            name=name,
            **fields,
        )
        targets.append(Target(ep_name, provider, device, selection={"device_type": name}))
    return targets


def _create_device(
    provider: Provider, device_type: str, integrated: bool = False, **fields: Any
) -> Device:
    capabilities = Capabilities(
        opsets=(7, min(provider.max_opset or get_max_opset(), get_max_opset())),
        dynamic_shapes=not (provider.static_shapes or device_type == "npu"),
        domains=None,
        quantized=True,
        fp16=provider.supports_fp16 or provider.forces_tf32 or device_type == "npu",
        power_modes=_POWER_MODES if provider.supports_power_modes else ("default",),
        priority=provider.supports_power_modes,
    )
    fields["version"] += f", onnxruntime {ort.__version__}"
    fields["details"] = {
        **fields.get("details", {}),
        **get_driver_details(provider),
        "distributions": list_runtime_distributions(),
    }
    # Among devices of one type the integrated ones rank last, so none comes before `cpu`.
    integrated = integrated or provider.integrated or device_type == "cpu"
    return Device(type=device_type, integrated=integrated, capabilities=capabilities, **fields)  # type: ignore[arg-type]


def _explain_missing_providers(packages: list[str]) -> str:
    if packages:
        return f"{' and '.join(packages)} found no device"
    return (
        f"onnxruntime {ort.__version__} has only its CPU provider. Install a build with "
        "other providers, or a package such as onnxruntime-ep-webgpu"
    )
