"""Identifies the CPU. An optimized model is specific to its instruction sets."""

import platform
from contextlib import suppress
from functools import cache

from numpy._core._multiarray_umath import __cpu_features__


@cache
def _read_cpuinfo() -> dict[str, str]:
    """Return the fields of the first core in /proc/cpuinfo, or none on other systems."""
    fields = {}
    with suppress(OSError), open("/proc/cpuinfo", encoding="utf-8") as lines:
        for line in iter(lines.readline, "\n"):
            if not line:
                break
            key, _, value = line.partition(":")
            fields[key.strip()] = value.strip()
    return fields


def get_name() -> str:
    """Return the CPU's model name, or else its architecture."""
    return _read_cpuinfo().get("model name") or platform.machine()


def get_vendor() -> str:
    """Return the CPU's vendor, or "" if it is unknown."""
    vendor_id = _read_cpuinfo().get("vendor_id", "")
    return {"AuthenticAMD": "AMD", "GenuineIntel": "Intel"}.get(vendor_id, vendor_id)


@cache
def get_features() -> tuple[str, ...]:
    """Return the instruction sets from which ONNX Runtime selects kernels and weight layouts."""
    numpy_features = {feature.lower() for feature, present in __cpu_features__.items() if present}
    flags = (_read_cpuinfo().get("flags") or _read_cpuinfo().get("Features", "")).split()
    unknown_to_numpy = ("avx_vnni", "amx", "i8mm", "bf16", "sme")
    return tuple(
        sorted(numpy_features | {flag for flag in flags if flag.startswith(unknown_to_numpy)})
    )


def is_x86() -> bool:
    """Return whether ONNX Runtime uses its x86 kernels."""
    return "sse2" in get_features()


def saturates_int8() -> bool:
    """Return whether uint8 x int8 kernels add pairs of products in 16 bits: x86 without VNNI."""
    flags = set(get_features())
    if not is_x86():
        return False
    return "avx512vnni" not in flags and ("avx512f" in flags or "avx_vnni" not in flags)
