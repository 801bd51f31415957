"""Published models run entirely on the NPU, and match their TFLite runtime exactly."""

import numpy as np
import pytest
from PIL import Image

import hal
from plugins.npu_sim.tests.oracles import load_litert_reference, load_tflite_micro

TINY_MODELS = ["kws", "vww", "resnet8", "ad01", "person_detect", "micro_speech"]
OTHER_HARDWARE = [{"sram_kib": 4}, {"preset": "micro"}, {"preset": "edge"}, {"rows": 3, "cols": 5}]


def assert_matches_oracle(content, load_oracle, hints, test_data):
    model, run_oracle = hal.load(content), load_oracle(content)
    (desc,) = model.inputs
    shape, rng = (1, *desc.shape[1:]), np.random.default_rng(0)
    samples = [rng.integers(0, 256, shape), rng.normal(128, 8, shape), np.full(shape, 255)]
    if len(shape) == 4:
        for photo in ("parrot.jpg", "chelsea.png", "person.bmp"):
            image = Image.open(test_data / "images" / photo).resize(shape[2:0:-1])
            samples.append(np.reshape(image.convert("RGB" if shape[3] == 3 else "L"), shape))
    with hal.compile(model, backends=["npu_sim"], hints={"npu_sim": hints}) as compiled:
        for sample in samples:
            x = (sample.astype(int) + np.iinfo(desc.dtype).min).astype(desc.dtype)
            (result,) = compiled.run(x).values()
            np.testing.assert_array_equal(result, run_oracle([x]), strict=True)


@pytest.mark.parametrize("name", TINY_MODELS)
@pytest.mark.parametrize(
    "hints", [{}, *(pytest.param(hints, marks=pytest.mark.slow) for hints in OTHER_HARDWARE)]
)
def test_equals_tflite_micro(name, hints, test_data):
    assert_matches_oracle(
        (test_data / f"tflite/{name}_int8.tflite").read_bytes(), load_tflite_micro, hints, test_data
    )


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["int8", "uint8"])
@pytest.mark.parametrize("hints", [{}, {"preset": "micro"}])
def test_mobilenet_equals_litert(dtype, hints, test_data):
    content = (test_data / f"tflite/mobilenet_v2_224_{dtype}.tflite").read_bytes()
    assert_matches_oracle(content, load_litert_reference, hints, test_data)
