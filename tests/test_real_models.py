"""Published models, against ONNX Runtime used directly."""

import shutil

import numpy as np
import onnx
import onnxruntime
import pytest

import hal
from tests import real_models
from tests.fakes import parse_model


def run_onnx_runtime(name, inputs):
    return onnxruntime.InferenceSession(real_models.get_model_path(name)).run(None, inputs)[0]


def compute_relative_error(compiled, inputs, expected):
    (actual,) = compiled.run(inputs).values()
    assert actual.shape == expected.shape
    return np.abs(actual - expected).max() / np.abs(expected).max()


@pytest.mark.download
@pytest.mark.parametrize("name", real_models.REAL_MODELS)
def test_cold_warm_and_saved_give_onnx_runtimes_result(name, tmp_path, cache_dir):
    inputs = real_models.create_inputs(name, 2, 16)
    expected = run_onnx_runtime(name, inputs)
    for _ in ("cold", "warm"):
        with hal.compile(real_models.get_model_path(name)) as compiled:
            assert (
                compiled.plan.backends,
                compute_relative_error(compiled, inputs, expected) < 1e-5,
            ) == (["cpu"], True)
            compiled.save(tmp_path / "model.hal")
    assert (
        compute_relative_error(
            hal.load_compiled(tmp_path / "model.hal", cache=False), inputs, expected
        )
        < 1e-5
    )


@pytest.mark.download
@pytest.mark.parametrize("name", real_models.REAL_MODELS)
def test_a_random_split_gives_the_unsplit_result_and_no_false_alarm(name):
    loaded, inputs = (
        hal.load(real_models.get_model_path(name)),
        real_models.create_inputs(name, 1, 16),
    )
    rng = np.random.default_rng(0)
    moved = [node.name for node in loaded.ir.graph if rng.random() < 0.2]
    options = {"backends": ["cpu", "reference"], "exclude": {"cpu": moved}, "cache": False}
    with hal.compile(loaded, **options) as compiled:
        assert len(compiled.plan.partitions) > 8
        # MiniLM in int8 quantizes at run time, so a last bit can move a value by a whole step.
        assert compute_relative_error(compiled, inputs, run_onnx_runtime(name, inputs)) < (
            0.1 if "int8" in name else 1e-4
        )
    report = hal.verify(loaded, inputs, backends="cpu", every_node=True, cache=False)
    assert report.ok, report


@pytest.mark.download
@pytest.mark.parametrize("name", ["resnet18", "resnet50"])
def test_resnets_label_the_photos(name, test_data):
    from hal.tools.images import ImageOptions, read_image

    compiled = hal.compile(real_models.get_model_path(name))
    options = ImageOptions(mean=real_models.IMAGENET_MEAN, std=real_models.IMAGENET_STD, fit="crop")
    for photo, classes in (
        ("parrot.jpg", {88}),
        ("chelsea.png", {281, 282, 285}),
        ("coffee.png", {967, 968}),
    ):
        image = read_image(test_data / "images" / photo, compiled.inputs[0], options)
        assert compiled.run(image)["logits"].argmax() in classes


@pytest.mark.slow
def test_a_model_over_2_gb(tmp_path, cache_dir):
    rows, width = 140_000, 4096
    proto = parse_model(f"g (int64[N] i) => (float[N, {width}] y) {{ y = Gather(w, i) }}")
    weight = proto.graph.initializer.add(name="w", data_type=1, dims=[rows, width])
    weight.data_location = onnx.TensorProto.EXTERNAL
    weight.external_data.add(key="location", value="weights")
    with (tmp_path / "weights").open("wb") as file:
        file.seek((rows - 1) * width * 4)
        file.write(np.arange(width, dtype=np.float32).tobytes())
    (tmp_path / "model.onnx").write_bytes(proto.SerializeToString())
    for _ in ("cold", "warm"):
        with hal.compile(tmp_path / "model.onnx") as compiled:
            result = compiled.run([0, rows - 1])["y"]
        np.testing.assert_array_equal(result, [np.zeros(width), np.arange(width)])
    shutil.rmtree(cache_dir)  # frees the disk space
