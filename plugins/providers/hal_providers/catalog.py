"""The properties of each known provider. An unlisted provider runs with its own defaults."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from hal.plugin import Device, Options

DefaultsFunction = Callable[[Options, Device], dict[str, Any]]

EXCLUDED_PROVIDERS = {"CPUExecutionProvider", "AzureExecutionProvider"}
"""The cpu plugin runs the first, and the second would send data off the machine."""


@dataclass(frozen=True)
class Provider:
    """The properties of a provider that ONNX Runtime does not report."""

    name: str
    """The backend's name."""
    vendor: str = ""
    type: Literal["cpu", "gpu", "npu", "other"] = "other"
    """The device type, if ONNX Runtime lists no device."""
    get_defaults: DefaultsFunction = lambda options, device: {}
    """Returns the provider options that correspond to `Options`. Hints override them."""
    rejected_options: Mapping[str, str] = field(default_factory=dict)
    """Provider options that cannot work as hints, each with the reason."""
    supports_fp16: bool = False
    """Whether `get_defaults` uses `allow_fp16`."""
    supports_power_modes: bool = False
    """Whether `get_defaults` uses `power` and `priority`."""
    integrated: bool = False
    max_opset: int | None = None
    """Set if its kernels lag behind ONNX Runtime's. The core converts newer models down."""
    static_shapes: bool = False
    emulated_on_cpu: bool = False
    """A CPU among its devices is a software adapter or an emulator."""
    selects_own_device: bool = False
    """It lists each GPU, but selects one itself, whichever is requested."""
    runs_serially: bool = False
    """Its sessions must not run concurrently."""
    uses_boolean_words: bool = False
    """Its options take "true" and "false", not "1" and "0"."""
    forces_tf32: bool = False
    """It rounds the factors of float32 products to TF32, and has no option to disable that."""
    has_float64: bool = False
    """It computes float64 in float64, or declines it. Others convert it to float32."""
    has_exact_integers: bool = False
    """It computes each integer type in that type, or declines it. Others use int32 or float32."""
    slow_compile: bool = False
    """Opening a session builds an engine, which can take minutes."""
    crashes_on_empty: bool = False
    """Some of its kernels crash the process on an empty tensor."""
    json_options: tuple[str, ...] = ()
    """Its options that hold a JSON object, in which a hint replaces only the keys that it sets."""


def _get_cuda_defaults(options: Options, device: Device) -> dict[str, Any]:
    return {"use_tf32": options.allow_fp16}


def _get_tensorrt_defaults(options: Options, device: Device) -> dict[str, Any]:
    return {"trt_fp16_enable": options.allow_fp16}


def _get_tensorrt_rtx_defaults(options: Options, device: Device) -> dict[str, Any]:
    return {"enable_cuda_graph": False}  # some releases capture by default


def _get_migraphx_defaults(options: Options, device: Device) -> dict[str, Any]:
    return {"migraphx_fp16_enable": True} if options.allow_fp16 else {}


def _get_cann_defaults(options: Options, device: Device) -> dict[str, Any]:
    return {"precision_mode": "force_fp16" if options.allow_fp16 else "must_keep_origin_dtype"}


def _get_coreml_defaults(options: Options, device: Device) -> dict[str, Any]:
    """Return Core ML's default provider options, which select the MLProgram format.

    The default format, NeuralNetwork, lacks float16 tensors, LayerNormalization and Gelu.
    """
    if options.allow_fp16:
        return {
            "ModelFormat": "MLProgram",
            "MLComputeUnits": "ALL",  # adds the Neural Engine, which computes in float16
            "AllowLowPrecisionAccumulationOnGPU": True,
        }
    return {"ModelFormat": "MLProgram", "MLComputeUnits": "CPUAndGPU"}


def _get_openvino_defaults(options: Options, device: Device) -> dict[str, Any]:
    """Return OpenVINO's default provider options, which force float32 unless `allow_fp16`.

    OpenVINO otherwise uses float16 on a GPU, and bfloat16 on a CPU that has it.
    """
    config = {}
    if device.type != "npu" and not options.allow_fp16:
        config = {"EXECUTION_MODE_HINT": "ACCURACY", "INFERENCE_PRECISION_HINT": "f32"}
    if device.type == "cpu":
        config["INFERENCE_NUM_THREADS"] = str(options.thread_count)
    return {"load_config": {device.type.upper(): config}} if config else {}


def _get_qnn_defaults(options: Options, device: Device) -> dict[str, Any]:
    if device.type == "gpu":
        return {"backend_type": "gpu"}
    performance_modes = {
        "default": "default",
        "high-performance": "burst",
        "low-power": "power_saver",
    }
    return {
        "backend_type": "htp",
        "offload_graph_io_quantization": False,  # by default that runs on the CPU
        "htp_performance_mode": performance_modes[options.power],
        "qnn_context_priority": options.priority.replace("medium", "normal"),
    }


def _get_webgpu_defaults(options: Options, device: Device) -> dict[str, Any]:
    """Return WebGPU's default provider options.

    Without `enableRobustness`, an out-of-range index can read other buffers on the device.
    """
    return {"enableMatmulFp32Accumulation": not options.allow_fp16, "enableRobustness": True}


GRAPH_CAPTURE_OPTIONS = {
    *("enable_cuda_graph", "trt_cuda_graph_enable", "nv_cuda_graph_enable", "enable_hip_graph"),
    *("enable_graph_capture", "enableGraphCapture"),
}
"""Rejected for every provider: a captured graph replays on fixed device buffers."""

_WEBGPU_STARTUP_OPTIONS = dict.fromkeys(
    [
        *("powerPreference", "dawnBackendType", "adapterIndex", "validationMode"),
        *("enableRobustness", "maxStorageBufferBindingSize", "maxNumPendingDispatches"),
        *(f"{kind}BufferCacheMode" for kind in ("storage", "uniform", "queryResolve", "default")),
    ],
    "the provider reads it only as it starts its device, which all models share",
)


_EXACT_TYPES: dict[str, Any] = {"has_float64": True, "has_exact_integers": True}
"""For providers that register a kernel for each type."""

_CUDA = Provider("cuda", "NVIDIA", "gpu", _get_cuda_defaults, supports_fp16=True, **_EXACT_TYPES)
_PROVIDERS = {
    "CUDA": _CUDA,
    "CudaPlugin": _CUDA,
    "Tensorrt": Provider(
        "tensorrt",
        "NVIDIA",
        "gpu",
        _get_tensorrt_defaults,
        supports_fp16=True,
        uses_boolean_words=True,
        forces_tf32=True,
        has_exact_integers=True,  # since TensorRT 10
        slow_compile=True,
    ),
    "NvTensorRTRTX": Provider(
        "tensorrt_rtx",
        "NVIDIA",
        "gpu",
        _get_tensorrt_rtx_defaults,
        forces_tf32=True,
        has_exact_integers=True,
        slow_compile=True,
    ),
    "MIGraphX": Provider(
        "migraphx",
        "AMD",
        "gpu",
        _get_migraphx_defaults,
        supports_fp16=True,
        uses_boolean_words=True,
        slow_compile=True,
    ),
    "VitisAI": Provider(
        "vitisai", "AMD", "npu", integrated=True, static_shapes=True, slow_compile=True
    ),
    "CANN": Provider(
        "cann", "Huawei", "npu", _get_cann_defaults, supports_fp16=True, slow_compile=True
    ),
    "CoreML": Provider(
        "coreml",
        "Apple",
        "gpu",
        _get_coreml_defaults,
        supports_fp16=True,
        integrated=True,
        static_shapes=True,
        slow_compile=True,
    ),
    "Dml": Provider(
        "directml",
        "Microsoft",
        "gpu",
        max_opset=21,
        runs_serially=True,
        uses_boolean_words=True,
        **_EXACT_TYPES,
    ),
    "OpenVINO": Provider(
        "openvino",
        "Intel",
        "cpu",
        _get_openvino_defaults,
        supports_fp16=True,
        uses_boolean_words=True,
        slow_compile=True,
        json_options=("load_config",),
    ),
    "Dnnl": Provider("dnnl", "Intel", "cpu"),
    "Xnnpack": Provider("xnnpack", "Google", "cpu"),
    "QNN": Provider(
        "qnn",
        "Qualcomm",
        "npu",
        _get_qnn_defaults,
        supports_fp16=True,
        supports_power_modes=True,
        integrated=True,
        static_shapes=True,
        emulated_on_cpu=True,
        slow_compile=True,
    ),
    "WebGpu": Provider(
        "webgpu",
        "",
        "gpu",
        _get_webgpu_defaults,
        _WEBGPU_STARTUP_OPTIONS,
        emulated_on_cpu=True,
        selects_own_device=True,
        max_opset=24,
        runs_serially=True,
        crashes_on_empty=True,
        **_EXACT_TYPES,
    ),
}


def get_provider(ep_name: str) -> Provider:
    """Return the properties of the provider `ep_name`, such as "CUDAExecutionProvider"."""
    stem = ep_name.removesuffix("ExecutionProvider")
    return _PROVIDERS.get(stem) or Provider(re.sub(r"\W+", "_", stem.lower()))
