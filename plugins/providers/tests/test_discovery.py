"""Discovery and options of providers, with ONNX Runtime's device queries mocked."""

import json
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import onnx
import pytest

import hal
from hal.plugin import Graph, NoDeviceError, Options
from hal_cpu.ort.executor import OrtExecutor
from hal_cpu.ort.session import create_session_options, ort
from hal_providers import discovery, executor, identity, support
from hal_providers import target as target_module
from hal_providers.backend import ProviderBackend, ProviderHints
from hal_providers.catalog import Provider
from hal_providers.compiler import ProviderCompiler
from hal_providers.messages import format_error
from tests.fakes import parse_model


def create_ep_device(name, device_type, vendor_id=1, device_id=2, **metadata):
    hardware = SimpleNamespace(
        type=getattr(ort.OrtHardwareDeviceType, device_type),
        vendor="Acme",
        vendor_id=vendor_id,
        device_id=device_id,
        metadata=metadata,
    )
    return SimpleNamespace(
        ep_name=name, ep_vendor="Acme", ep_options={}, ep_metadata={}, device=hardware
    )


@pytest.fixture
def find_targets(monkeypatch):
    hal.get_plugins()  # otherwise the installed plugin would keep the mocked devices for later tests

    def find_targets(*built_in, devices=(), packages=()):
        names = [f"{name}ExecutionProvider" for name in (*built_in, "Azure", "CPU")]
        monkeypatch.setattr(ort, "get_available_providers", lambda: names)
        monkeypatch.setattr(ort, "get_ep_devices", lambda: list(devices))
        monkeypatch.setattr(discovery, "_list_packages", lambda: list(packages))
        return discovery.find_targets()

    return find_targets


@pytest.fixture
def get_provider_options(monkeypatch):
    """A function that returns the options that a built-in provider's session would receive."""

    def get_provider_options(target, hints=None, **options):
        providers = []
        session = SimpleNamespace(get_providers=lambda: [target.ep_name])
        monkeypatch.setattr(
            target_module, "open_session", lambda *args: providers.extend(args[2]) or session
        )
        target.create_session(
            b"", create_session_options(Options()), Options(**options), hints or {}
        )
        return providers[0][1]

    return get_provider_options


def test_backends_are_named_after_providers(find_targets):
    targets = find_targets("CUDA", "Tensorrt", "CoreML", "Dml", "QNN", "AcmeX")
    names = {ProviderBackend(target).name for target in targets}
    assert names == {"cuda", "tensorrt", "coreml", "directml", "qnn", "acmex"}


def test_azure_is_never_a_backend(find_targets):
    with pytest.raises(NoDeviceError, match="only its CPU provider"):
        find_targets(devices=[create_ep_device("AzureExecutionProvider", "CPU")])


def test_provider_that_onnx_runtime_silently_replaces_is_offline(find_targets, capfd, recwarn):
    backend = ProviderBackend(find_targets("Dnnl")[0])
    assert backend.status == "offline"
    assert "Dnnl" in backend.offline_reason
    assert capfd.readouterr() == ("", "")


def test_broken_package_is_offline_and_does_not_affect_others(find_targets):
    targets = {
        target.provider.name: target
        for target in find_targets("CUDA", packages=["onnxruntime_ep_gone"])
    }
    assert set(targets) == {"cuda", "gone"}
    assert "onnxruntime_ep_gone does not load: No module" in targets["gone"].get_offline_reason()


def test_devices_are_distinguished_and_ranked(find_targets):
    name = "OpenVINOExecutionProvider"
    targets = find_targets(
        devices=[
            create_ep_device(name, "CPU"),
            create_ep_device(name, "NPU"),
            create_ep_device(name, "GPU", Discrete="0"),
            create_ep_device(name, "GPU", Discrete="1", Description="Arc"),
            create_ep_device(name, "GPU", is_virtual="1"),
            create_ep_device(f"{name}.AUTO", "GPU"),
        ]
    )
    assert [target.device.type for target in targets] == ["gpu", "gpu", "npu", "cpu"]
    assert (targets[0].device.name, targets[1].device.integrated) == ("Arc", True)
    assert not any(target.device.simulated for target in targets)


def test_software_adapters_are_simulated(find_targets):
    warp = create_ep_device("DmlExecutionProvider", "GPU", 0x1414, 0x8C)
    targets = find_targets(devices=[warp, create_ep_device("WebGpuExecutionProvider", "CPU")])
    assert [(target.device.type, target.device.simulated) for target in targets] == [
        ("gpu", True)
    ] * 2


def test_webgpu_is_one_backend_for_several_adapters(find_targets):
    assert (
        len(
            find_targets(
                devices=[create_ep_device("WebGpuExecutionProvider", "GPU", 1, i) for i in (1, 2)]
            )
        )
        == 1
    )


def test_provider_on_the_processor_ranks_after_cpu(find_targets, register):
    (target,) = find_targets("Xnnpack")

    class Plugin:
        @hal.plugin.hookimpl
        def hal_devices(self):
            return [target.device]

        @hal.plugin.hookimpl
        def hal_create_backend(self):
            return ProviderBackend(target)

    register(Plugin())
    assert [b.name for b in hal.get_backends("cpu", offline=True)][:2] == ["cpu", "xnnpack"]


@pytest.mark.parametrize(
    ("name", "key", "exact_value", "reduced_value"),
    [
        ("CUDA", "use_tf32", "0", "1"),
        ("CudaPlugin", "use_tf32", "0", "1"),
        ("Tensorrt", "trt_fp16_enable", "false", "true"),
        ("CoreML", "MLComputeUnits", "CPUAndGPU", "ALL"),
        ("CANN", "precision_mode", "must_keep_origin_dtype", "force_fp16"),
    ],
)
def test_precision_is_reduced_only_with_allow_fp16(
    find_targets, get_provider_options, name, key, exact_value, reduced_value
):
    (target,) = find_targets(name)
    assert (
        get_provider_options(target)[key],
        get_provider_options(target, allow_fp16=True)[key],
    ) == (exact_value, reduced_value)


@pytest.mark.parametrize("allow_fp16", [False, True])
def test_core_ml_always_gets_an_ml_program(find_targets, get_provider_options, allow_fp16):
    assert (
        get_provider_options(find_targets("CoreML")[0], allow_fp16=allow_fp16)["ModelFormat"]
        == "MLProgram"
    )


def test_tensorrt_rtx_does_not_capture_graphs_by_default(find_targets, get_provider_options):
    assert get_provider_options(find_targets("NvTensorRTRTX")[0])["enable_cuda_graph"] == "0"


@pytest.mark.parametrize("encode", [dict, json.dumps])
def test_load_config_hint_is_merged_with_the_float32_defaults(find_targets, encode):
    (openvino,) = find_targets(devices=[create_ep_device("OpenVINOExecutionProvider", "CPU")])
    hint = {"CPU": {"NUM_STREAMS": "2", "INFERENCE_NUM_THREADS": "3"}, "GPU": {"A": "b"}}
    provider_options = openvino.get_provider_options(Options(), {"load_config": encode(hint)})
    defaults = {"EXECUTION_MODE_HINT": "ACCURACY", "INFERENCE_PRECISION_HINT": "f32"}
    assert json.loads(provider_options["load_config"]) == hint | {"CPU": defaults | hint["CPU"]}


@pytest.mark.parametrize("hint", ["config.json", "[]", 3])
def test_load_config_hint_must_be_an_object(find_targets, hint):
    (openvino,) = find_targets(devices=[create_ep_device("OpenVINOExecutionProvider", "CPU")])
    with pytest.raises(hal.OptionError, match="load_config must be a dict or a JSON object"):
        openvino.check_hints(Options(), {"load_config": hint})


def test_providers_that_build_engines_are_slow_to_compile(find_targets):
    backends = map(ProviderBackend, find_targets("CUDA", "Tensorrt", "Dml"))
    assert [backend.name for backend in backends if backend.slow_compile] == ["tensorrt"]


def test_build_with_the_rocm_provider_is_referred_to_migraphx(find_targets, monkeypatch):
    monkeypatch.setattr(ort, "InferenceSession", object)  # it has no assignment before 1.24
    with pytest.raises(NoDeviceError, match="MIGraphX"):
        find_targets("ROCM")


def create_fake_nvml(gpu_name, driver_version):
    return SimpleNamespace(
        nvmlInit_v2=lambda: 0,
        nvmlShutdown=lambda: 0,
        nvmlSystemGetDriverVersion=lambda text, size: setattr(text, "value", driver_version),
        nvmlDeviceGetCount_v2=lambda pointer: setattr(pointer.contents, "value", 1),
        nvmlDeviceGetHandleByIndex_v2=lambda index, pointer: 0,
        nvmlDeviceGetName=lambda handle, text, size: setattr(text, "value", gpu_name),
    )


def test_device_identifies_the_gpu_driver_packages_and_tf32_setting(
    find_targets, monkeypatch, tmp_path
):
    def find_device(gpu_name=b"T4", driver_version=b"580"):
        nvml = create_fake_nvml(gpu_name, driver_version)
        monkeypatch.setattr(identity.ctypes, "CDLL", lambda name: nvml)
        return find_targets("Tensorrt")[0].device.model_dump_json()

    monkeypatch.delenv("NVIDIA_TF32_OVERRIDE", raising=False)
    monkeypatch.syspath_prepend(tmp_path)
    assert find_device() == find_device()
    devices = {find_device(), find_device(b"A100"), find_device(driver_version=b"590")}
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "0")
    devices.add(find_device())
    (tmp_path / "onnxruntime_gpu-1.32.0.dist-info").mkdir()
    assert len({*devices, find_device()}) == 5


def test_hints_override_default_options(find_targets, get_provider_options):
    provider_options = get_provider_options(
        find_targets("CUDA")[0], {"device_id": 1, "use_tf32": True, "more": {"a": 1}}
    )
    assert provider_options == {"device_id": "1", "use_tf32": "1", "more": json.dumps({"a": 1})}


@pytest.mark.parametrize(("name", "reason"), [("QNN", "no float32"), ("Tensorrt", "TF32")])
def test_float32_is_declined_if_the_provider_would_round_it(
    find_targets, name, reason, monkeypatch
):
    monkeypatch.delenv("NVIDIA_TF32_OVERRIDE", raising=False)
    monkeypatch.setattr(
        support, "_check_assignment", lambda model, ops, *arguments: dict.fromkeys(ops)
    )
    graph = Graph(
        hal.load(parse_model("g (float[2,2] x) => (float[2,2] y) { y = MatMul(x, x) }")).ir
    )
    (target,) = find_targets(name)
    assert reason in support.get_unsupported_reasons(graph, target, Options(), {})[0]
    assert support.get_unsupported_reasons(graph, target, Options(allow_fp16=True), {}) == [None]


@pytest.mark.parametrize(
    ("name", "hint", "reason"),
    [
        ("CUDA", "enable_cuda_graph", "would miss new inputs"),
        ("NvTensorRTRTX", "enable_cuda_graph", "would miss new inputs"),
        ("Acme", "enable_hip_graph", "would miss new inputs"),
        ("CudaPlugin", "device_id", "choose one by its name"),
        ("WebGpu", "powerPreference", "only as it starts"),
    ],
)
def test_ineffective_hint_is_rejected(find_targets, name, hint, reason):
    (target,) = find_targets(devices=[create_ep_device(f"{name}ExecutionProvider", "GPU")])
    with pytest.raises(hal.OptionError, match=reason):
        ProviderBackend(target).configured(Options(), ProviderHints(**{hint: 1}))


def test_no_provider_lists_an_opset_that_cpu_does_not(find_targets):
    assert find_targets("CUDA")[0].device.capabilities.opsets == (
        hal.get_backend("cpu").device.capabilities.opsets
    )


@pytest.mark.parametrize(
    ("message", "error_type"),
    [
        ("CUDA failure 700: an illegal memory access was encountered", hal.DeviceLostError),
        ("tid(5a68) 887A0005 The GPU device instance has been suspended", hal.DeviceLostError),
        ("vkQueueSubmit failed with VK_ERROR_DEVICE_LOST", hal.DeviceLostError),
        ("CUDA failure 2: out of memory", RuntimeError),
    ],
)
def test_fatal_driver_error_raises_device_lost_error(
    find_targets, monkeypatch, tmp_path, message, error_type
):
    def raise_error(*arguments):
        raise RuntimeError(message)

    (target,) = find_targets("CUDA")
    monkeypatch.setattr(target, "get_offline_reason", lambda: None)
    (tmp_path / executor.INPUT_LIMITS_FILE).write_text("{}")
    artifact = SimpleNamespace(folder=tmp_path, inputs=())
    monkeypatch.setattr(
        OrtExecutor, "__init__", lambda self, _: setattr(self, "artifact", artifact)
    )
    monkeypatch.setattr(OrtExecutor, "run", raise_error)
    with pytest.raises(error_type, match=message[-20:]):
        executor.ProviderExecutor(target, artifact).run([])


def test_models_that_differ_only_in_weights_get_different_file_names(tmp_path):
    """Otherwise TensorRT's engine cache would return the engine of the other model."""
    names = []
    for index, value in enumerate((1, 2, 1)):
        text = "g (float[9999] x) => (float[9999] y) { y = Add(x, w) }"
        graph = Graph(hal.load(parse_model(text, w=np.full(9999, value, np.float32))).ir)
        (directory := tmp_path / str(index)).mkdir()
        ProviderCompiler(Provider("tensorrt")).compile(graph, SimpleNamespace(folder=directory))
        names += [file.name for file in directory.glob("*.onnx")]
    assert names[0] == names[2] != names[1]


def test_probe_model_is_valid():
    onnx.checker.check_model(target_module.PROBE_MODEL, full_check=True)


def test_format_error_removes_source_locations():
    error = (
        "[ONNXRuntimeError] : 11 : EP_FAIL : /src/a.cc:60 onnxruntime::Config "
        "onnxruntime::{anonymous}::Parse(const onnxruntime::Options&) Invalid layout: (zz)\n\n"
    )
    assert format_error(error) == "Invalid layout: (zz)"


def test_listing_imports_no_onnx_and_prints_nothing():
    script = """
import sys, hal
hal.get_backends()
assert next(p for p in hal.get_plugins() if p.name == "providers").error is None
assert not {"onnx", "onnx_ir"} & set(sys.modules)
"""
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (process.returncode, process.stdout, process.stderr) == (0, "", "")
