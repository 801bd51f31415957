import numpy as np
import pytest

import hal
from hal.plugin import Graph
from hal.tools.images import ImageOptions, read_image
from tests import real_models

IMAGENET = {"mean": real_models.IMAGENET_MEAN, "std": real_models.IMAGENET_STD}


def get_first_output(compiled, inputs):
    return next(iter(compiled.run(inputs).values()))


@pytest.mark.download
@pytest.mark.parametrize("backend", ["cpu", "npu_sim"])
def test_resnet18_keeps_its_labels(test_data, backend):
    source = hal.load(real_models.get_model_path("resnet18"))
    quantized = hal.quantize(source, test_data / "images", **IMAGENET)
    labels = {"chelsea.png": 285, "coffee.png": 967, "parrot.jpg": 88}  # cat, espresso, macaw
    with hal.compile(quantized, backends=[backend]) as compiled:
        for name, label in labels.items():
            x = read_image(test_data / "images" / name, source.inputs[0], ImageOptions(**IMAGENET))
            assert get_first_output(compiled, x).argmax() == label


@pytest.mark.download
def test_a_transformer_keeps_its_embeddings(default_weight_bits):
    rng = np.random.default_rng(0)

    def make_sentence(length):
        ids = np.array([[101, *rng.integers(2000, 8000, length), 102, *[0] * (30 - length)]])
        return {"input_ids": ids, "attention_mask": (ids > 0) * 1, "token_type_ids": ids * 0}

    source = hal.load(real_models.get_model_path("minilm"))
    samples, unseen = [make_sentence(n) for n in (30, 28, 25, 30, 22, 30)], make_sentence(20)

    def compute_embedding(model):
        embedding = get_first_output(hal.compile(model, backends=["cpu"]), unseen)[0, :22].mean(0)
        return embedding / np.linalg.norm(embedding)

    def compute_similarity(**options):
        quantized = hal.quantize(source, samples, **options)
        assert sum(op.type == "MatMulInteger" for op in Graph(quantized.ir).ops) == 36
        return compute_embedding(source) @ compute_embedding(quantized)

    similarity_8_bit = compute_similarity(weight_bits=8)
    assert similarity_8_bit > 0.998
    if default_weight_bits == 7:  # twice the step gives at most four times the squared error
        assert 1 < (1 - compute_similarity()) / (1 - similarity_8_bit) < 4


@pytest.mark.parametrize("name", ["vww_f32", "resnet8_f32"])
def test_an_imported_tflite_model_is_fully_quantized(test_data, name):
    source = hal.load(test_data / "tflite" / f"{name}.tflite")
    quantized = hal.quantize(source, test_data / "images")
    assert (quantized.inputs, quantized.outputs) == (source.inputs, source.outputs)
    assert all(op.quantized or "uantizeLinear" in op.type for op in Graph(quantized.ir).ops)
    assert quantized.error < 0.1


def test_a_hybrid_tflite_model_is_fully_quantized(test_data):
    source = hal.load(test_data / "tflite" / "kws_hybrid.tflite")
    samples = np.random.default_rng(0).random((4, 49, 10, 1), np.float32)
    quantized = hal.quantize(source, samples)
    assert all(op.quantized or "uantizeLinear" in op.type for op in Graph(quantized.ir).ops)
    (actual,), (expected,) = (hal.compile(m).run(samples[:1]).values() for m in (quantized, source))
    np.testing.assert_allclose(actual, expected, atol=0.05)


def test_an_emulated_integer_layer_is_not_quantized_again(test_data):
    source = hal.load(test_data / "tflite" / "mnist_lstm_int8.tflite")
    with pytest.raises(hal.ModelError, match="already quantized"):
        hal.quantize(source, np.ones((1, 28, 28), source.inputs[0].dtype))
