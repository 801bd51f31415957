"""Compares published models with LiteRT, run directly and through the delegate."""

import subprocess
import sys
from collections import Counter
from functools import partial

import numpy as np
import onnx
import pytest
from PIL import Image

import hal
from hal.runtime.compiled_model import get_runner
from hal_cpu.ort import processor
from tests.formats.tflite.writer import assert_close, create_interpreter, invoke_interpreter

FLOAT_MODELS = [
    "face_detection_short_f16",
    "kws_hybrid",
    "mnist_lstm_f32",
    "resnet8_f32",
    "selfie_segmentation_f16",
    "vww_f32",
]
SMALL_QUANTIZED_MODELS = [
    "ad01_int8",
    "kws_int8",
    "micro_speech_int8",
    "mnist_lstm_int8",
    "resnet8_int8",
    "vww_int8",
]
LARGE_QUANTIZED_MODELS = [
    "mobilenet_v2_224_int8",
    "mobilenet_v2_224_uint8",
    "movenet_lightning_int8",
    "traffic_ssd_uint8",
]
PHOTOS = ["astronaut.png", "chelsea.png", "coffee.png", "parrot.jpg"]


@pytest.fixture
def read_model(test_data):
    return lambda name: (test_data / "tflite" / f"{name}.tflite").read_bytes()


def load_photo(path, desc):
    mode = "RGB" if desc.shape[3] == 3 else "L"
    pixels = np.asarray(Image.open(path).convert(mode).resize(desc.shape[2:0:-1]))
    pixels = pixels.reshape(1, *desc.shape[1:])
    if desc.dtype.kind == "f":
        return np.float32(pixels / 255)
    return pixels if desc.dtype == np.uint8 else (pixels ^ 128).view(np.int8)


def generate_samples(model, test_data, count=4):
    """Return `count` feeds: photos for image inputs, and seeded noise for other inputs."""
    rng = np.random.default_rng(0)

    def generate_sample(desc, index):
        if desc.layout and desc.shape[3] == 3:
            return load_photo(test_data / "images" / PHOTOS[index % 4], desc)
        shape = [size or 1 for size in desc.shape]
        if desc.quant:
            noise = rng.normal(desc.quant.zero_points[0], 20, shape)
            return noise.clip(*desc.quant.bounds).astype(desc.dtype)
        return rng.random(shape, np.float32)

    return [
        {desc.name: generate_sample(desc, index) for desc in model.inputs} for index in range(count)
    ]


def create_runners(content):
    """Return stateful functions that run the model directly and through the delegate."""
    stream = hal.compile(content, backends=["cpu"], threads=1).stream()
    delegate = hal.litert.Delegate(content, backends=["cpu"], threads=1)
    delegated = create_interpreter(content, "AUTO", delegate)
    assert (len(delegate.partitions), delegate.declined) == (1, [])
    return lambda feed: list(stream.run(feed).values()), partial(invoke_interpreter, delegated)


@pytest.mark.parametrize("name", FLOAT_MODELS)
def test_float_models_match_litert(name, read_model, test_data):
    content = read_model(name)
    interpreter = create_interpreter(content, "AUTO" if "selfie" in name else "BUILTIN_REF")
    runners = create_runners(content)
    for feed in generate_samples(hal.load(content), test_data):
        expected = invoke_interpreter(interpreter, feed)
        for run in runners:
            assert_close(run(feed), expected)


@pytest.mark.parametrize(
    "name",
    [
        *SMALL_QUANTIZED_MODELS,
        *(pytest.param(n, marks=pytest.mark.slow) for n in LARGE_QUANTIZED_MODELS),
    ],
)
def test_quantized_error_is_comparable_to_litert_kernels(name, read_model, test_data):
    content = read_model(name)
    model, (direct, delegated) = hal.load(content), create_runners(content)
    reference, *others = (
        create_interpreter(content, k)
        for k in ("BUILTIN_REF", "AUTO", "BUILTIN_WITHOUT_DEFAULT_DELEGATES")
    )
    errors = []
    for feed in generate_samples(model, test_data, 32 if "lstm" in name else 4):
        expected, actual = invoke_interpreter(reference, feed), direct(feed)
        assert_close(delegated(feed), actual)
        results = (actual, *(invoke_interpreter(other, feed) for other in others))
        errors.append(
            [
                [np.abs(a.astype(float) - b).mean() for a, b in zip(s, expected, strict=True)]
                for s in results
            ]
        )
    hal_error, *litert_errors = np.mean(errors, axis=0)
    min_tolerance = [0.5 if desc.quant else 1e-4 for desc in model.outputs]  # Half a step.
    assert (hal_error <= 2 * np.max(litert_errors, axis=0) + min_tolerance).all(), (
        hal_error,
        litert_errors,
    )


@pytest.mark.parametrize("name", FLOAT_MODELS + SMALL_QUANTIZED_MODELS + LARGE_QUANTIZED_MODELS)
def test_input_and_output_descriptors_match_litert(name, read_model):
    model, interpreter = hal.load(read_model(name)), create_interpreter(read_model(name), "AUTO")
    details = interpreter.get_input_details() + interpreter.get_output_details()
    for desc, detail in zip(model.inputs + model.outputs, details, strict=True):
        assert (desc.name, desc.dtype) == (detail["name"], detail["dtype"])
        assert [size or -1 for size in desc.shape] == detail["shape_signature"].tolist()
        quant = (desc.quant.scales[0], desc.quant.zero_points[0]) if desc.quant else (0, 0)
        assert quant == detail["quantization"]


@pytest.mark.parametrize("name", ["ad01_int8", "kws_hybrid", "resnet8_f32", "vww_int8"])
def test_batch_matches_individual_rows(name, read_model, test_data):
    compiled = hal.compile(read_model(name), backends=["cpu"])
    rows = [
        next(iter(feed.values()))
        for feed in generate_samples(get_runner(compiled).engine.request.model, test_data)
    ]
    expected = np.concatenate([next(iter(compiled.run(row).values())) for row in rows])
    assert_close(compiled.run(np.concatenate(rows)).values(), [expected])


@pytest.mark.parametrize("name", LARGE_QUANTIZED_MODELS[:2])
def test_photos_are_classified_correctly(name, read_model, test_data):
    labels = (test_data / "images" / "imagenet_labels.txt").read_text().splitlines()
    compiled = hal.compile(read_model(name), backends=["cpu"])
    for file, words in zip(
        PHOTOS[1:], (("cat", "tabby"), ("espresso", "cup"), ("macaw",)), strict=True
    ):
        (scores,) = compiled.run(
            load_photo(test_data / "images" / file, compiled.inputs[0])
        ).values()
        assert any(word in labels[scores.argmax()] for word in words)


def test_tflite_micro_only_model(read_model, test_data):
    compiled = hal.compile(read_model("person_detect_int8"), backends=["cpu"])
    for file, expected in (("person.bmp", [-113, 113]), ("no_person.bmp", [57, -57])):
        pixels = np.asarray(Image.open(test_data / "images" / file)).view(np.int8)
        (scores,) = compiled.run(pixels.reshape(1, 96, 96, 1)).values()
        np.testing.assert_allclose(scores[0], expected, atol=4)  # TFLite Micro rounds differently.


@pytest.mark.parametrize(
    "name",
    ["kws_int8", "resnet8_f32", "selfie_segmentation_f16", "vww_int8", *LARGE_QUANTIZED_MODELS[:2]],
)
def test_no_transpose_between_convolutions(name, read_model):
    graph = hal.load(read_model(name)).ir.graph
    convolutions = [index for index, node in enumerate(graph) if node.op_type.startswith("Conv")]
    assert "Transpose" not in [node.op_type for node in graph][convolutions[0] : convolutions[-1]]


@pytest.mark.skipif(not processor.is_x86(), reason="measured on x86 only")
@pytest.mark.parametrize(
    "name", ["ad01_int8", "kws_int8", "resnet8_int8", "vww_int8", *LARGE_QUANTIZED_MODELS[:2]]
)
def test_quantized_groups_use_integer_kernels(name, read_model, tmp_path):
    hal.compile(read_model(name), backends=["cpu"], cache=tmp_path)
    (optimized_path,) = tmp_path.rglob("model.onnx")
    types = Counter(
        node.op_type for node in onnx.load(optimized_path, load_external_data=False).graph.node
    )
    imported_types = Counter(node.op_type for node in hal.load(read_model(name)).ir.graph)
    assert (types["Conv"], types["QGemm"]) == (0, imported_types["Gemm"])
    assert types["QLinearConv"] >= imported_types["Conv"]  # Extra ones duplicate channels.
    assert types["DequantizeLinear"] == 0
    assert types["Transpose"] <= 1


def test_loading_does_not_import_litert(test_data):
    code = "import sys, hal; sys.modules['ai_edge_litert'] = None; print(hal.load(sys.argv[1]).inputs[0])"
    path = test_data / "tflite" / "kws_int8.tflite"
    result = subprocess.run([sys.executable, "-c", code, path], capture_output=True, text=True)
    assert result.stdout.strip() == "int8[?, 49, 10, 1]", result.stderr
