"""Operator forms that a provider accepts, and then fails on or computes incorrectly.

Providers share much of their shape logic with the CPU provider, so its known bugs apply to all.
"""

from typing import Any

from hal.plugin import Mapper, Op
from hal_cpu.ort import known_bugs, rewrites
from hal_providers.common_bugs import KnownBug
from hal_providers.openvino_bugs import OPENVINO_BUGS
from hal_providers.openvino_quantization import QUANTIZATION_BUGS
from hal_providers.target import Target
from hal_providers.webgpu_bugs import WEBGPU_BUGS

_DISPLAY_NAMES = {"openvino": "OpenVINO", "webgpu": "WebGPU"}
_BUGS: dict[str, tuple[KnownBug, ...]] = {"openvino": OPENVINO_BUGS, "webgpu": WEBGPU_BUGS}


def _find_bug(op: Op, target: Target) -> KnownBug | None:
    bugs = _BUGS.get(target.provider.name, ())
    if (target.provider.name, target.device.type) == ("openvino", "cpu"):
        bugs += QUANTIZATION_BUGS
    matches = (bug for bug in bugs if op.domain == bug.domain and op.type in bug.op_types)
    return next((bug for bug in matches if bug.applies(op)), None)


def find_known_bug(op: Op, target: Target) -> str | None:
    """Return a description of the bug that `op` would trigger on `target`, if there is one."""
    if bug := _find_bug(op, target):
        display_name = _DISPLAY_NAMES[target.provider.name]
        return f"the {display_name} provider {bug.description.format(op.type)}"
    return known_bugs.find_known_bug(op)


def rewrite_operator(op: Op, target: Target, mapper: Mapper) -> Any:
    """Return equivalent nodes that avoid the bug, or None. The core checks their support too."""
    if (bug := _find_bug(op, target)) and bug.rewrite:
        return bug.rewrite(op, mapper)
    return rewrites.rewrite_operator(op, mapper) if known_bugs.find_known_bug(op) else None
