"""The backend with the core's saved models and `hal.verify`."""

import numpy as np
import pytest

import hal
from hal.runtime.compiled_model import get_runner
from hal.runtime.random_inputs import generate_random_inputs
from hal.tools.images import ImageOptions, read_image
from tests.fakes import parse_model


def test_a_saved_model_omits_dump_and_fault_hints(tmp_path):
    graph = parse_model(
        "g (int8[1, 4] q) => (int8[1, 4] r) { x = DequantizeLinear(q, s, z) y = Relu(x) r = QuantizeLinear(y, s, z) }",
        s=np.float32(0.5),
        z=np.int8(0),
    )
    hints = {"npu_sim": {"preset": "micro", "fault": "lost", "dump": tmp_path / "dump"}}
    hal.compile(graph, backends="npu_sim", hints=hints, cache=False).save(tmp_path / "model.hal")
    loaded = hal.load_compiled(tmp_path / "model.hal")
    assert loaded.run([[1, -2, 3, -4]])["r"].tolist() == [[1, 0, 3, 0]]
    saved_hints = get_runner(loaded).engine.request.options.hints["npu_sim"]
    assert (saved_hints["preset"], "dump" in saved_hints) == ("micro", False)


@pytest.mark.slow
def test_verify_attributes_reordered_detection_boxes_to_rounding(test_data):
    detector = hal.load(test_data / "tflite" / "traffic_ssd_uint8.tflite")
    image = detector.inputs[0]
    inputs = generate_random_inputs(detector.inputs)
    inputs[image.name] = read_image(test_data / "images" / "astronaut.png", image, ImageOptions())
    report = hal.verify(detector, inputs, backends="npu_sim,cpu", cache=False)
    assert report.ok, report
