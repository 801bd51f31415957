"""A hardware abstraction layer for neural-network inference.

    import hal

    with hal.compile("model.onnx") as compiled:
        outputs = compiled.run({"x": x})

Names that need onnx, or that few apps use, are loaded on first use.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from hal.garbage_collection import skip_young_collection

with skip_young_collection():
    from hal.descriptors import QuantParams, TensorDesc
    from hal.errors import (
        BackendError,
        DeadlineError,
        DeviceLostError,
        HalError,
        HalWarning,
        InputError,
        ModelError,
        OptionError,
        UnsupportedError,
    )
    from hal.formats.loading import load
    from hal.graph.model import Model
    from hal.options import Options
    from hal.planning.plan import Plan
    from hal.plugin import Backend, Device, Tensor
    from hal.registry.discovery import PluginInfo, get_backend, get_backends, get_plugins, register
    from hal.runtime.compiled_model import CompiledModel, compile
    from hal.runtime.stream import Stream
    from hal.version import __version__

if TYPE_CHECKING:
    from hal.compilation.planning import explain
    from hal.runtime.profiling import Profile
    from hal.runtime.saved import load_compiled
    from hal.tools.quantize import quantize
    from hal.tools.verify import verify

_LAZY = {
    "Profile": "hal.runtime.profiling",
    "explain": "hal.compilation.planning",
    "load_compiled": "hal.runtime.saved",
    "quantize": "hal.tools.quantize",
    "verify": "hal.tools.verify",
}
_SUBPACKAGES = ("litert", "webnn")

__all__ = [
    "Backend",
    "BackendError",
    "CompiledModel",
    "DeadlineError",
    "Device",
    "DeviceLostError",
    "HalError",
    "HalWarning",
    "InputError",
    "Model",
    "ModelError",
    "OptionError",
    "Options",
    "Plan",
    "PluginInfo",
    "Profile",
    "QuantParams",
    "Stream",
    "Tensor",
    "TensorDesc",
    "UnsupportedError",
    "__version__",
    "compile",
    "explain",
    "get_backend",
    "get_backends",
    "get_plugins",
    "load",
    "load_compiled",
    "quantize",
    "register",
    "verify",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name in _SUBPACKAGES:
            return import_module(f"hal.{name}")
        if name not in _LAZY:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(_LAZY[name]), name)
