"""The WHILE loops of Keras's recurrent layers become one operator, or else a Scan."""

import pytest

import hal
from tests.formats.tflite import graphs
from tests.formats.tflite.graphs import build_keras_layer
from tests.formats.tflite.writer import (
    assert_close,
    create_interpreter,
    invoke_interpreter,
    make_constant,
    make_input,
)


def assert_converts_to(net, expected_op_type):
    model = hal.load(net.content)
    loops = {"GRU", "LSTM", "Loop", "RNN", "Scan"}
    assert [node.op_type for node in model.ir.graph if node.op_type in loops] == [expected_op_type]
    actual = hal.compile(model, backends=["cpu"], cache=False, threads=1).run(net.feed)
    assert_close(actual.values(), invoke_interpreter(create_interpreter(net.content), net.feed))


@pytest.mark.parametrize("sequences", [True, False])
@pytest.mark.parametrize("cell", ["GRU", "LSTM", "RNN"])
def test_standard_cell_becomes_one_operator(cell, sequences):
    assert_converts_to(build_keras_layer(cell, sequences=sequences), cell)


@pytest.mark.parametrize(
    "transform",
    [
        lambda op, hidden, step: op("MUL", hidden, make_constant(0.5)),
        lambda op, hidden, step: op("ADD", hidden, op("CAST", step)),
    ],
)
@pytest.mark.parametrize("cell", ["GRU", "LSTM"])
def test_modified_cell_becomes_scan(cell, transform):
    assert_converts_to(build_keras_layer(cell, transform=transform), "Scan")


def test_hybrid_cell_quantizes_state_in_each_step():
    assert_converts_to(build_keras_layer("GRU", weights="hybrid+"), "Scan")


def test_dynamic_update_slice_loop_becomes_scan():
    assert_converts_to(graphs.build_recurrent_loop(), "Scan")


@pytest.mark.parametrize("limit", [5, 3, 0])
@pytest.mark.parametrize(("weights", "expected_op_type"), [(None, "LSTM"), ("hybrid", "Scan")])
def test_dynamic_trip_count(weights, expected_op_type, limit):
    assert_converts_to(
        build_keras_layer("LSTM", weights=weights, limit=make_input(limit)), expected_op_type
    )


@pytest.mark.parametrize(("start", "limit"), [(1, 5), (0, 3), (0, 0)])
def test_unwritten_buffer_rows_are_preserved(start, limit):
    net = build_keras_layer("RNN")
    (loop,) = net.graph.operators
    loop.inputs[0], loop.inputs[-1] = (
        net.add_tensor(make_constant(start)),
        net.add_tensor(make_constant(limit)),
    )
    assert_converts_to(net, "Loop")
