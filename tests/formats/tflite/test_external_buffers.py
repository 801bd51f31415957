"""Models whose weights are byte ranges of other files."""

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema

import hal
from tests.formats.tflite.cases import generate_floats
from tests.formats.tflite.writer import (
    assert_close,
    create_interpreter,
    invoke_interpreter,
    make_constant,
    make_input,
    make_single_op_model,
)

HEADER_BYTES = 64


def create_dense_model(row_count=3):
    inputs = [
        make_input(generate_floats(2, 16)),
        make_constant(generate_floats(row_count, 16)),
        make_constant(generate_floats(row_count)),
    ]
    return make_single_op_model("FULLY_CONNECTED", inputs)


def save_with_external_buffers(net, directory):
    """Move each constant of `net` into a file of its own, and return the model's path."""
    model = net.model
    model.externalBufferGroups, model.externalBuffers = [], []
    for index, tensor in enumerate(tensor for tensor in net.graph.tensors if tensor.buffer):
        data = model.buffers[tensor.buffer].data.tobytes()
        model.buffers[tensor.buffer].data = None
        tensor.buffer, tensor.externalBuffer = 0, 2**31 + index
        (directory / f"{index}.bin").write_bytes(bytes(HEADER_BYTES) + data)
        model.externalBufferGroups.append(schema.ExternalBufferGroupT(f"{index}.bin"))
        model.externalBuffers.append(
            schema.ExternalBufferT(2**31 + index, index, HEADER_BYTES, len(data), "unpacked")
        )
    (path := directory / "model.tflite").write_bytes(net.content)
    return path


def run_model(path, inputs):
    with hal.compile(path, backends=["cpu"]) as compiled:
        return list(compiled.run(inputs).values())


@pytest.mark.parametrize("row_count", [3, 300_000], ids=["small", "over the constant budget"])
def test_external_weights_match_embedded_weights(tmp_path, row_count):
    net = create_dense_model(row_count)
    expected = invoke_interpreter(create_interpreter(net.content), net.feed)
    assert_close(run_model(save_with_external_buffers(net, tmp_path), net.feed), expected)


def test_changed_weights_invalidate_the_cache(tmp_path):
    net = create_dense_model()
    path = save_with_external_buffers(net, tmp_path)
    run_model(path, net.feed)
    (tmp_path / "0.bin").write_bytes(bytes(HEADER_BYTES + 3 * 16 * 4))
    np.testing.assert_array_equal(run_model(path, net.feed)[0][0], net.specs[2].value)


def test_saving_does_not_replace_the_weights(tmp_path):
    model = hal.load(save_with_external_buffers(create_dense_model(), tmp_path))
    with pytest.raises(hal.OptionError, match="would replace"):
        model.save(tmp_path / "0.bin")


@pytest.mark.parametrize(
    ("table", "field", "value", "cause"),
    [
        ("externalBufferGroups", "name", "other.bin", "'other.bin', which is missing"),
        ("externalBufferGroups", "name", "../0.bin", "outside the model's"),
        ("externalBuffers", "packing", "tiled", "packing 'tiled'"),
        ("externalBuffers", "offset", 2**63, "truncated"),
        ("externalBuffers", "length", 1000, "truncated"),
        ("externalBuffers", "length", 8, "has 2 values, expected 48"),
        ("externalBuffers", "group", 5, "external buffer group 5"),
        ("externalBuffers", "id", 5, "unknown external buffer"),
    ],
)
def test_error_message_names_the_cause(tmp_path, table, field, value, cause):
    net = create_dense_model()
    path = save_with_external_buffers(net, tmp_path)
    setattr(getattr(net.model, table)[0], field, value)
    path.write_bytes(net.content)
    with pytest.raises(hal.ModelError, match=cause):
        hal.load(path)


def test_bytes_and_the_delegate_cannot_use_external_buffers(tmp_path):
    path = save_with_external_buffers(create_dense_model(), tmp_path)
    with pytest.raises(hal.ModelError, match="Load it by its path"):
        hal.load(path.read_bytes())
    with pytest.raises(hal.UnsupportedError, match=r"external buffers in '0\.bin'"):
        hal.litert.Delegate(path)
