"""The `webgpu` backend compared with a session created directly on that provider.

It needs onnxruntime-ep-webgpu. Where HAL_TEST_NEW_MESA names the ICD file of Mesa 26.2 or later,
it runs on that software adapter, and otherwise on the machine's GPU.
"""

import os
from functools import partial
from typing import Any

import numpy as np
import onnxruntime as ort

import hal
from benchmarks.timing import measure_interleaved
from tests import real_models


def create_webgpu_session(path: Any) -> Any:
    """Return a session with ONNX Runtime's defaults. The plugin has registered the provider."""
    settings = ort.SessionOptions()
    settings.log_severity_level = 3
    devices = [d for d in ort.get_ep_devices() if d.ep_name == "WebGpuExecutionProvider"]
    settings.add_provider_for_devices(devices[:1], {})
    return ort.InferenceSession(path, settings)


def main() -> None:
    """Print the table."""
    if icd_path := os.environ.get("HAL_TEST_NEW_MESA"):
        os.environ.update(VK_ICD_FILENAMES=icd_path, ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER="1")
    backend = hal.get_backend("webgpu")
    if backend.offline_reason:
        raise SystemExit(f"webgpu is offline: {backend.offline_reason}")
    digits = os.path.join(os.path.dirname(__file__), "..", "examples", "digits.onnx")
    cases = {
        "digits": (digits, {"image": np.zeros((1, 1, 8, 8), np.float32)}),
        "resnet18": (real_models.get_model_path("resnet18"), real_models.create_inputs("resnet18")),
        "minilm": (real_models.get_model_path("minilm"), real_models.create_inputs("minilm")),
    }
    print(f"On: {backend.device.name}\n")
    print("| Model | ORT, ms | nnhal, ms | nnhal / ORT |\n|---|---|---|---|")
    for name, (path, feed) in cases.items():
        with hal.compile(path, backends=["webgpu", "cpu"], cache=False) as compiled:
            calls = {
                "ort": partial(create_webgpu_session(path).run, None, feed),
                "hal": partial(compiled.run, feed),
            }
            # A run of under a millisecond is mostly waking the driver's threads, which is noisy.
            timing_options = (
                {"rounds": 201, "seconds": 0.005, "pause": 0}
                if name == "digits"
                else {"rounds": 13}
            )
            ort_seconds, hal_seconds = measure_interleaved(calls, **timing_options).values()
        cells = f"{ort_seconds * 1e3:.3f} | {hal_seconds * 1e3:.3f}"
        print(f"| {name} | {cells} | {hal_seconds / ort_seconds:.2f}x |", flush=True)


if __name__ == "__main__":
    main()
