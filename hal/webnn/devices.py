"""Converts WebNN's device options into the options of `hal.compile`."""

from typing import Any, Literal

from hal.errors import OptionError, UnsupportedError
from hal.options import Options, Power
from hal.planning.candidates import get_candidates
from hal.plugin.backend import Backend
from hal.registry.discovery import get_backends, get_plugins
from hal.webnn.arguments import check_enum

MLDeviceType = Literal["cpu", "gpu", "npu"]
MLPowerPreference = Power


def resolve_compile_options(
    device_type: MLDeviceType | None,
    power_preference: MLPowerPreference,
    accelerated: bool,
    options: dict[str, Any],
) -> Options:
    """Validate the arguments of `create_context`, and merge them into one `Options`."""
    check_enum("power_preference", power_preference, MLPowerPreference)
    if device_type is not None:
        check_enum("device_type", device_type, MLDeviceType)
    if not accelerated and device_type not in (None, "cpu"):
        raise OptionError(f"device_type={device_type!r} contradicts accelerated=False")
    if power_preference != "default":
        if options.get("power", power_preference) != power_preference:
            raise OptionError("power contradicts power_preference: pass only one of them")
        options = {**options, "power": power_preference}
    if device_type or not accelerated:
        if options.get("backends") is not None:
            raise OptionError("backends cannot be combined with device_type or accelerated=False")
        options = {
            **options,
            "backends": _select_backends(device_type or "cpu", options.get("power")),
        }
    parsed_options = Options.parse(options)
    if parsed_options.backends:
        get_candidates(parsed_options)  # reject unknown backend names before a graph is built
    return parsed_options


def _select_backends(device_type: MLDeviceType, power: Power | None) -> list[Backend]:
    """Return the best backend of `device_type`, followed by the CPU fallbacks."""
    backends = get_backends(device_type)
    if not backends:
        raise UnsupportedError(_format_missing_device_error(device_type))
    if power == "low-power" and device_type == "gpu":
        backends.sort(key=lambda backend: (backend.device.simulated, not backend.device.integrated))
    cpus = get_backends("cpu")
    return list(dict.fromkeys([backends[0], cpus[0], *(cpu for cpu in cpus if cpu.last_resort)]))


def _format_missing_device_error(device_type: MLDeviceType) -> str:
    lines = [f"there is no {device_type} device: install a plugin for one, or omit device_type"]
    for backend in get_backends(device_type, offline=True):
        lines.append(f"  backend {backend.name} is offline: {backend.offline_reason}")
    for plugin in get_plugins():
        if reason := plugin.error or plugin.no_device:
            lines.append(f"  plugin {plugin.name}: {reason}")
    return "\n".join(lines)
