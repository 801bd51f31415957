"""The rewrites of float operators take effect. tests/formats/tflite checks their results."""

import numpy as np
import pytest

import hal
from hal.plugin import run_passes
from hal_cpu.ort import processor
from hal_cpu.passes.clipped_lstm import speculate_clipped_lstms
from hal_cpu.passes.hybrid_products import rewrite_hybrid_products
from hal_cpu.passes.prelu import decompose_prelus
from tests.formats.tflite.cases import (
    generate_floats,
    generate_input,
    generate_lstm_weights,
    generate_weights,
)
from tests.formats.tflite.graphs import CONV_OPTIONS, build_blockwise_weights
from tests.formats.tflite.writer import (
    TANH,
    SubgraphWriter,
    assert_close,
    create_interpreter,
    invoke_interpreter,
    make_constant,
    make_single_op_model,
)


def get_rewritten_types(writer):
    model = hal.load(writer.content).ir.clone()
    run_passes(model, [decompose_prelus, rewrite_hybrid_products, speculate_clipped_lstms])
    return [node.op_type for node in model.graph]


@pytest.mark.skipif(not processor.is_x86(), reason="needs x86")
@pytest.mark.parametrize(
    ("slope_shape", "keeps_prelu"), [((1, 1, 8), False), ((8,), False), ((5, 1), True)]
)
def test_per_channel_prelu_becomes_convolutions(slope_shape, keeps_prelu):
    writer = SubgraphWriter()
    inputs = [generate_input("float32", 2, 4, 5, 3), *generate_weights("float32", (8, 1, 1, 3))]
    writer.set_outputs(
        writer.add_operator(
            "PRELU",
            [
                writer.add_operator("CONV_2D", inputs, **CONV_OPTIONS),
                make_constant(generate_floats(*slope_shape)),
            ],
        )
    )
    assert ("PRelu" in get_rewritten_types(writer)) == keeps_prelu
    actual = hal.compile(writer.content, backends=["cpu"]).run(writer.feed)
    assert_close(
        actual.values(), invoke_interpreter(create_interpreter(writer.content), writer.feed)
    )


@pytest.mark.parametrize(("peepholes", "lstm_count"), [(False, 1), (True, 0)])
def test_clipped_lstm_without_peepholes_uses_the_lstm_kernel(peepholes, lstm_count):
    weights, states = generate_lstm_weights(peepholes=peepholes)
    inputs, options = [generate_input("float32", 2, 20, 5), *weights, *states], {"cell_clip": 10.0}
    writer = make_single_op_model(
        "UNIDIRECTIONAL_SEQUENCE_LSTM", inputs, fused_activation_function=TANH, **options
    )
    assert get_rewritten_types(writer).count("LSTM") == lstm_count


def test_cell_clip_with_a_delayed_effect_is_applied():
    """Saturated gates increase each cell by 1 for 15 steps, and then decrease it."""
    weights, states = generate_lstm_weights()
    for gate, (slope, bias) in enumerate(((0, 20), (0, 20), (4, 0), (0, 1))):
        weights[gate] = make_constant(np.full((4, 5), slope, np.float32))
        weights[11 + gate] = make_constant(np.full(4, bias, np.float32))
    steps = generate_input("float32", 2, 30, 5)
    steps.value[:, :15], steps.value[:, 15:] = 1, -1
    options = {"fused_activation_function": TANH, "cell_clip": 10.0}
    writer = make_single_op_model(
        "UNIDIRECTIONAL_SEQUENCE_LSTM", [steps, *weights, *states], **options
    )
    stream, interpreter = (
        hal.compile(writer.content, backends=["cpu"]).stream(),
        create_interpreter(writer.content),
    )
    for _ in range(2):
        assert_close(stream.run(writer.feed).values(), invoke_interpreter(interpreter, writer.feed))


@pytest.mark.parametrize(
    ("row_count", "asymmetric", "expected_type"),
    [
        (1, True, "DynamicQuantizeMatMul"),
        (3, True, "MatMulIntegerToFloat"),
        (3, False, "MatMulIntegerToFloat"),
    ],
)
@pytest.mark.parametrize("saturates", sorted({True, processor.saturates_int8()}))
def test_hybrid_layers_multiply_integers(
    row_count, asymmetric, expected_type, saturates, monkeypatch
):
    monkeypatch.setattr(processor, "saturates_int8", lambda: saturates)
    inputs = [generate_input("float32", row_count, 40), *generate_weights("hybrid+", (16, 40))]
    writer = make_single_op_model("FULLY_CONNECTED", inputs, asymmetric_quantize_inputs=asymmetric)
    assert expected_type in get_rewritten_types(writer)
    compiled = hal.compile(writer.content, backends=["cpu"], cache=False)
    x, interpreter = inputs[0].value, create_interpreter(writer.content)
    for feed in ({"t0": value} for value in (x, np.abs(x), -np.abs(x), 0 * x)):
        assert_close(compiled.run(feed).values(), invoke_interpreter(interpreter, feed))


def test_blockwise_weights_stay_in_four_bits():
    assert "MatMulNBits" in get_rewritten_types(build_blockwise_weights())
