import os
import subprocess
import sys
from types import SimpleNamespace

import pytest

import hal
import hal_gpu
from hal.plugin import hookimpl
from hal_gpu.runtime import adapters
from hal_gpu.target import LIMITS
from tests.fakes import CHAIN, DIGITS, parse_model


def create_adapter(name, kind, api="Vulkan", number=0, features=()):
    info = {"device": name, "vendor": "v", "description": "1.0", "vendor_id": 1}
    info |= {"device_id": number, "adapter_type": kind, "backend_type": api}
    return SimpleNamespace(
        info=info, features=features, limits=dict.fromkeys(LIMITS.values(), 2**20)
    )


LAPTOP = [
    create_adapter("software", "CPU", number=1),
    create_adapter(
        "small", "IntegratedGPU", number=2, features=["shader-f16", "cooperative-matrix"]
    ),
    create_adapter("large", "DiscreteGPU", "D3D12", number=3),
    create_adapter("large", "DiscreteGPU", number=3),
    create_adapter("large", "DiscreteGPU", "OpenGL", number=0),
]


def run_python(code, **environment):
    process = subprocess.run(
        [sys.executable, "-c", code], env=os.environ | environment, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr
    return process.stdout


def test_each_gpu_is_listed_once_and_the_best_first():
    large, small, software = adapters.describe_adapters(LAPTOP)
    assert (large.name, large.details["api"], large.capabilities.fp16) == ("large", "Vulkan", False)
    assert small.integrated and small.capabilities.fp16
    assert small.details["features"] == "shader-f16"
    assert [device.simulated for device in (large, small, software)] == [False, False, True]


def test_two_cards_of_one_kind_are_two_devices():
    assert (
        len(adapters.describe_adapters([create_adapter("card", "DiscreteGPU") for _ in range(2)]))
        == 2
    )


@pytest.mark.parametrize(("power", "name"), [("high-performance", "large"), ("low-power", "small")])
def test_power_chooses_between_integrated_and_discrete(register, power, name):
    class Laptop:
        @hookimpl
        def hal_devices(self):
            return list(adapters.describe_adapters(LAPTOP))

        @hookimpl
        def hal_create_backend(self, device):
            backend = hal_gpu.hal_create_backend(device)
            backend.name, backend.cost = device.name, lambda op: 0.0
            return backend

    register(Laptop())
    assert hal.explain(parse_model(CHAIN), power=power, shapes={"x": (50_000, 4)}).backends == [
        name
    ]


def test_the_device_has_the_adapters_own_limits(gpu):
    limits = adapters.get_adapters()[gpu.device].limits
    assert gpu.target.binding_bytes == limits["max-storage-buffer-binding-size"]
    assert gpu.open().device.limits["max-buffer-size"] == limits["max-buffer-size"]


def test_a_software_adapter_is_used_only_by_name(gpu):
    if not gpu.device.simulated:
        pytest.skip("the adapter is real")
    assert hal.explain(DIGITS).backends == ["cpu"]
    assert hal.explain(DIGITS, backends=["gpu"]).backends == ["gpu"]


@pytest.mark.skipif(sys.platform != "linux", reason="hides Vulkan's drivers")
def test_without_a_driver_it_says_what_to_install():
    code = "import hal; print([p.no_device for p in hal.get_plugins() if p.name == 'gpu'])"
    missing_driver = dict.fromkeys(("VK_ICD_FILENAMES", "VK_DRIVER_FILES"), "no-such-driver.json")
    assert "mesa-vulkan-drivers" in run_python(code, **missing_driver)


def test_importing_the_plugin_and_a_warm_start_are_light(gpu, cache_dir):
    shapes = {"image": (1, 1, 8, 8)}
    hal.compile(DIGITS, backends=["gpu"], shapes=shapes).close()
    code = f"""
import sys, numpy, hal, hal_gpu
list_heavy_modules = lambda: sorted({{"wgpu", "onnx", "onnx_ir", "hal.codegen"}} & set(sys.modules))
print(list_heavy_modules())
compiled = hal.compile({str(DIGITS)!r}, backends=["gpu"], shapes={shapes})
print(round(compiled.run(numpy.ones((1, 1, 8, 8), "f"))["probabilities"].sum()), list_heavy_modules())
"""
    assert run_python(code).splitlines() == ["[]", "1 ['wgpu']"]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_gets_errors_and_exits(gpu):
    code = f"""
import os, signal, sys, numpy, hal
x = numpy.ones((1, 1, 8, 8), "f")
compiled = hal.compile({str(DIGITS)!r}, backends=["gpu"])
compiled.run(x)
backend = hal.get_backend("gpu")
tensor = backend.create_tensor(hal.TensorDesc(dtype="float32", shape=(4,)))
if not os.fork():
    signal.alarm(60)
    for call in (lambda: compiled.run(x), tensor.numpy, lambda: backend.create_tensor(tensor.desc)):
        try:
            call()
        except hal.HalError as error:
            print("forked" in str(error))
    tensor.close()
    compiled.close()
    sys.exit()
print(os.wait()[1], len(compiled.run(x)))
"""
    assert run_python(code).split() == ["True", "True", "True", "0", "1"]


def test_a_backend_finds_its_adapter_after_its_device_is_replaced(gpu):
    backend = type(gpu)(gpu.device)
    backend.device = gpu.device.model_copy(update={"simulated": not gpu.device.simulated})
    assert backend.open().device.limits == gpu.open().device.limits
