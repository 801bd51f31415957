"""Loading checks each limit before it allocates."""

import tracemalloc

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnx.numpy_helper import from_array

import hal
from hal.graph import limits
from hal.graph.passes.constant_folding import fold_constants
from tests.fakes import parse_model

BRANCHES = """g (bool c, float x) => (float y) { y = If(c) <
    then_branch = t () => (float a) <float[1] w = {1}> { a = Add(x, w) },
    else_branch = e () => (float b) { k = Constant<value = float[1] {1}>() b = Add(x, k) }> }"""


def measure_rejection_peak(source, message):
    hal.load(parse_model(BRANCHES))  # Excludes imports from the measurement.
    tracemalloc.start()
    try:
        with pytest.raises(hal.ModelError, match=message):
            hal.load(source)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def build_sparse_model(values, indices, shape, tensor_count=1):
    proto = parse_model("g () => (y) { y = Identity(w0) }")
    for index in range(tensor_count):
        parts = from_array(values, f"w{index}"), from_array(np.int64(indices))
        proto.graph.sparse_initializer.append(onnx.helper.make_sparse_tensor(*parts, shape))
    return proto


def write_overlapping_weights(directory, offsets):
    proto = parse_model("g () => (y) { y = Identity(w0) }")
    for index, offset in enumerate(offsets):
        tensor = proto.graph.initializer.add(
            name=f"w{index}", data_type=1, dims=[1 << 20], data_location=onnx.TensorProto.EXTERNAL
        )
        tensor.external_data.add(key="location", value="weights.bin")
        tensor.external_data.add(key="offset", value=str(offset))
    (directory / "weights.bin").write_bytes(bytes(max(offsets) + (4 << 20)))
    (directory / "model.onnx").write_bytes(proto.SerializeToString())
    return directory / "model.onnx"


def test_sparse_limit_covers_all_tensors_before_the_first_is_allocated():
    proto = build_sparse_model(np.float32([1]), [0], [64 << 20], tensor_count=5)
    assert measure_rejection_peak(proto, "past the limit") < 1 << 20


@pytest.mark.parametrize(
    ("values", "indices", "expected"),
    [
        (np.float32([7]), [[1, 0]], [[0, 0], [7, 0]]),
        (np.array(["a"], object), [1], [["", "a"], ["", ""]]),
    ],
)
def test_sparse_tensor_is_densified(values, indices, expected):
    assert hal.compile(build_sparse_model(values, indices, [2, 2])).run()["y"].tolist() == expected


@pytest.mark.parametrize("indices", [[-1], [4], [0, 1], [[0]], [[0, -1]]])
def test_invalid_sparse_indices_are_rejected(indices):
    with pytest.raises(hal.ModelError, match=r"index|indices"):
        hal.load(build_sparse_model(np.float32([7]), indices, [2, 2]))


def test_overlapping_external_weights_count_toward_the_limit_unless_tied(tmp_path):
    path = write_overlapping_weights(tmp_path, range(1, 600, 2))
    assert measure_rejection_peak(path, "past the limit") < 1 << 20
    assert hal.load(write_overlapping_weights(tmp_path, [1] * 300)).outputs[0].shape == (1 << 20,)


def test_external_tensor_is_compared_with_its_file_before_allocation(tmp_path):
    graph = ir.load(write_overlapping_weights(tmp_path, [0]))
    (tmp_path / "weights.bin").write_bytes(b"short")
    assert measure_rejection_peak(graph, "truncated") < 1 << 20


def test_subgraph_nodes_are_counted_before_deserialization(monkeypatch):
    proto = parse_model(BRANCHES)
    node = onnx.helper.make_node("Neg", ["x"], ["unused"])
    proto.graph.node[0].attribute[0].g.node.extend([node] * 20_000)
    monkeypatch.setattr(limits, "MAX_NODE_COUNT", 10_000)
    assert measure_rejection_peak(proto, "limit is 10,000") < 1 << 20


@pytest.mark.parametrize(("shape", "message"), [([1] * 65, "impossible"), ([1 << 40], "not fill")])
@pytest.mark.parametrize("is_attribute", [False, True])
def test_nested_tensors_are_validated(shape, message, is_attribute):
    proto = parse_model(BRANCHES)
    then_branch, else_branch = (attribute.g for attribute in proto.graph.node[0].attribute)
    tensor = else_branch.node[0].attribute[0].t if is_attribute else then_branch.initializer[0]
    tensor.dims[:] = shape
    with pytest.raises(hal.ModelError, match=message):
        hal.load(proto)


def test_constant_folding_checks_a_computed_size_before_allocation():
    graph = """g (float[1] x) => (float[] y) <float[2] squares = {67108864, 67108864}> {
        sizes = Sqrt(squares)  shape = Cast<to = 7>(sizes)  w = Expand(one, shape)  y = Add(x, w) }"""
    folded = hal.load(parse_model(graph, one=np.float32(1))).ir
    tracemalloc.start()
    try:
        fold_constants(folded)
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert [node.op_type for node in folded.graph] == ["Expand", "Add"]
    assert peak_bytes < 64 << 20  # The result of Expand has 256 MiB.
