"""Loading and normalizing ONNX models."""

import io
import os
import pickle
import zipfile

import numpy as np
import onnx
import onnx_ir
import pytest
from safetensors.numpy import save as save_safetensors

import hal
from tests.fakes import CHAIN, FakePlugin, compute_chain, parse_model

X = np.float32([[1, -2, 3, -4]])
WEIGHTS = np.random.default_rng(0).standard_normal((4, 9001)).astype(np.float32)
MATMUL = "g (float[N, 4] x) => (float[N, 9001] y) { y = MatMul(x, w) }"


def write_external_model(directory, location="model.data"):
    directory.mkdir(exist_ok=True)
    proto = parse_model(MATMUL, w=WEIGHTS)
    (directory / "model.data").write_bytes(WEIGHTS.tobytes())
    onnx.external_data_helper.set_external_data(proto.graph.initializer[0], location)
    proto.graph.initializer[0].ClearField("raw_data")
    (directory / "model.onnx").write_bytes(proto.SerializeToString())
    return directory / "model.onnx"


def assert_computes_product(source):
    np.testing.assert_allclose(hal.compile(source).run(X)["y"], X @ WEIGHTS, atol=1e-5)


def create_pytorch_checkpoint():
    with zipfile.ZipFile(data := io.BytesIO(), "w") as archive:
        archive.writestr("archive/data.pkl", pickle.dumps({}))
    return data.getvalue()


INVALID_FILES = {
    "empty": b"",
    "truncated": parse_model(MATMUL, w=WEIGHTS).SerializeToString()[:-900],
    "LFS pointer": b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n",
    "HTML page": b"\n<!DOCTYPE html><html></html>",
    "PyTorch checkpoint": create_pytorch_checkpoint(),
    "pickle": pickle.dumps({"weights": 1}, 2),
    "safetensors": save_safetensors({"w": WEIGHTS}),
    "neither an ONNX nor": b"just some words",
    "cycle through the nodes": parse_model(
        "g (float x) => (float y) { [a] y = Add(x, z) [b] z = Neg(y) }"
    ).SerializeToString(),
    "'ghost' is used": parse_model(
        "g (float x) => (float y) { y = Add(x, ghost) }"
    ).SerializeToString(),
    "opset 99": parse_model(CHAIN, opset=99).SerializeToString(),
    "imports no opset": parse_model(
        "g (float x) => (float y) { y = acme.Op(x) }"
    ).SerializeToString(),
}


@pytest.mark.parametrize("cause", INVALID_FILES)
def test_invalid_file_is_rejected_with_the_cause(tmp_path, cause):
    (tmp_path / "bad.onnx").write_bytes(INVALID_FILES[cause])
    with pytest.raises(hal.ModelError, match=f"bad.onnx.*{cause}"):
        hal.load(tmp_path / "bad.onnx")


def test_directory_missing_path_and_wrong_type_are_rejected(tmp_path):
    write_external_model(tmp_path)
    for source, cause in [
        (tmp_path, r"directory.*model\.onnx"),
        (tmp_path / "x", "not exist"),
        (3, "int"),
    ]:
        with pytest.raises(hal.ModelError, match=cause):
            hal.load(source)


def test_each_source_type_loads_and_is_not_modified(tmp_path):
    proto = parse_model(MATMUL, w=WEIGHTS)
    data, graph = proto.SerializeToString(), onnx_ir.from_proto(proto)
    path = tmp_path / "模型 é.json"  # The extension does not select the format.
    path.write_bytes(data)
    before = str(graph)
    for source in (path, str(path), data, bytearray(data), proto, graph, hal.load(path)):
        assert_computes_product(source)
    assert (proto.SerializeToString(), str(graph)) == (data, before)


@pytest.mark.parametrize("padding", range(8))
def test_large_weights_are_read_at_any_alignment(padding):
    proto = parse_model(MATMUL, w=WEIGHTS)
    proto.producer_name = "p" * padding
    weights = hal.load(proto.SerializeToString()).ir.graph.initializers["w"].const_value.numpy()
    np.testing.assert_array_equal(weights, WEIGHTS)


def test_linked_external_weights_load_as_in_the_hugging_face_cache(tmp_path, monkeypatch):
    blobs, snapshot = write_external_model(tmp_path / "blobs").parent, tmp_path / "snapshot"
    snapshot.mkdir()
    for name in ("model.onnx", "model.data"):
        (blobs / name).rename(blobs / f"{name}.blob")
        (snapshot / name).symlink_to(blobs / f"{name}.blob")
    os.link(blobs / "model.data.blob", tmp_path / "hard link")
    monkeypatch.chdir(tmp_path)
    assert_computes_product("snapshot/model.onnx")
    assert_computes_product(onnx_ir.load(snapshot / "model.onnx"))


@pytest.mark.parametrize(
    "location", ["../model.data", "/etc/hostname", "a/../../b", "C:\\w", "..\\w"]
)
def test_weights_outside_the_model_directory_are_rejected(tmp_path, location):
    with pytest.raises(hal.ModelError, match="outside the model's directory"):
        hal.load(write_external_model(tmp_path / "inner", location))


def test_missing_or_truncated_weights_are_rejected(tmp_path, monkeypatch):
    path = write_external_model(tmp_path)
    monkeypatch.chdir(tmp_path)
    with pytest.raises(hal.ModelError, match="by its path"):  # The working directory is not used.
        hal.load(path.read_bytes())
    (tmp_path / "model.data").write_bytes(b"short")
    with pytest.raises(hal.ModelError, match=r"model\.data.*truncated"):
        hal.load(path)
    (tmp_path / "model.data").unlink()
    with pytest.raises(hal.ModelError, match=r"model\.data.*missing"):
        hal.load(path)


def test_compiled_model_does_not_depend_on_its_source_files(tmp_path):
    compiled = hal.compile(write_external_model(tmp_path))
    (tmp_path / "model.data").write_bytes(b"")
    np.testing.assert_allclose(compiled.run(X)["y"], X @ WEIGHTS, atol=1e-5)


def test_nodes_are_sorted_and_uniquely_named():
    proto = parse_model(CHAIN)
    proto.graph.node.reverse()
    for node in proto.graph.node:
        node.name = "same"
    compiled = hal.compile(proto)
    np.testing.assert_allclose(compiled.run(X)["y"], compute_chain(X), rtol=1e-6)
    assert len(set(compiled.plan.partitions[0].nodes)) == 4


def test_stale_shapes_are_inferred_again():
    proto = onnx.shape_inference.infer_shapes(
        parse_model(
            "g (float[1, 4] x) => (int64[2] y, float[1, 4] a) { a = Relu(x) b = Neg(a) y = Shape(b) }"
        )
    )
    proto.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "batch"
    compiled = hal.compile(proto)
    assert compiled.outputs[1].shape == ("batch", 4)
    assert compiled.run(np.zeros((5, 4)))["y"].tolist() == [5, 4]


def test_interface_excludes_initializers_and_includes_quantization():
    proto = parse_model(
        "g (uint8[-1, 2] q, float s) => (float[N, 2] y) { y = DequantizeLinear(q, s, z) }",
        s=np.float32(0.5),
        z=np.uint8(128),
    )
    onnx.helper.set_model_props(proto, {"author": "me"})
    loaded = hal.load(proto)
    (desc,) = loaded.inputs
    assert (desc.shape, desc.quant.scales, desc.quant.zero_points) == ((None, 2), (0.5,), (128,))
    assert loaded.metadata == {"author": "me"}


def test_model_round_trips_through_save_and_pickle(tmp_path):
    loaded = hal.load(parse_model(MATMUL, w=WEIGHTS))
    loaded.save(tmp_path / "saved.onnx")
    onnx.checker.check_model(tmp_path / "saved.onnx", full_check=True)
    assert_computes_product(tmp_path / "saved.onnx")
    assert_computes_product(pickle.loads(pickle.dumps(loaded)))


def create_nested_functions(depth, width):
    functions = "".join(
        f"""<domain: "f", opset_import: ["": 21, "f": 1]> F{level} (v0) => (v{width}) {{
            {" ".join(f"v{i + 1} = {f'f.F{level + 1}' if level < depth else 'Neg'}(v{i})" for i in range(width))} }}"""
        for level in range(depth + 1)
    )
    return parse_model(
        f"g (float x) => (float y) {{ y = f.F0(x) }} {functions}", domains=', "f": 1'
    )


def test_node_count_nesting_depth_and_tensor_size_are_limited():
    assert hal.compile(create_nested_functions(2, 3)).run(2.0)["y"] == -2
    with pytest.raises(hal.ModelError, match="limit is 1,000,000"):
        hal.load(create_nested_functions(12, 10))
    with pytest.raises(hal.ModelError, match="deeper than the limit of 30"):
        hal.load(create_nested_functions(40, 1))
    proto = parse_model(MATMUL, w=WEIGHTS)
    proto.graph.initializer[0].dims[0] = 1 << 40
    with pytest.raises(hal.ModelError, match="do not fill their shape"):
        hal.load(proto)


def test_sparse_weights_load_within_the_size_limit():
    proto = parse_model("g (float[2, 2] x) => (float[2, 2] y) { y = Add(x, w) }")
    values, indices = (
        onnx.numpy_helper.from_array(a, "w") for a in (np.float32([7]), np.int64([1]))
    )
    proto.graph.sparse_initializer.append(onnx.helper.make_sparse_tensor(values, indices, [2, 2]))
    assert hal.compile(proto).run(np.zeros((2, 2)))["y"].tolist() == [[0, 7], [0, 0]]
    proto.graph.sparse_initializer[0].dims[0] = 1 << 40
    with pytest.raises(hal.ModelError, match="past the limit"):
        hal.load(proto)


def test_mutated_files_load_or_raise_model_error():
    rng = np.random.default_rng(0)
    data, rejected_count = (
        np.frombuffer(parse_model(CHAIN, unused=np.ones(3)).SerializeToString(), np.uint8),
        0,
    )
    for _ in range(500):
        mutant = data.copy()
        mutant[rng.integers(0, data.size, 2)] = rng.integers(0, 256, 2)
        try:
            hal.load(mutant.tobytes(), cache=False)
        except hal.ModelError:
            rejected_count += 1
    assert 0 < rejected_count < 500


@pytest.mark.parametrize(
    ("size", "kernel", "stride"), [(22, 1, 2), (6, 3, 2), (4, 2, 3), (7, 2, 2)]
)
def test_inferred_shape_of_a_ceil_mode_pool_matches_its_output(size, kernel, stride):
    attrs = f"kernel_shape = [{kernel}], strides = [{stride}], ceil_mode = 1"
    compiled = hal.compile(
        parse_model(f"g (float[1, 1, {size}] x) => (float[] y) {{ y = MaxPool<{attrs}>(x) }}", 17)
    )
    assert compiled.outputs[0].shape == compiled.run(np.ones((1, 1, size)))["y"].shape


@pytest.mark.parametrize(
    ("node", "cause"),
    [
        ("Add(x, n)", r"tensor\(float\) as its input 'A' but tensor\(int64\) as its input 'B'"),
        ("Abs(n)", r"tensor\(int64\) as its input 'X' but tensor\(float\) as its output"),
        ("Sin(n)", r"cannot have tensor\(int64\)"),
        ("Relu(x, x)", "cannot have 2 input"),
        ("Cast(n)", "lacks the attribute 'to'"),
        ("ReduceSum<axes = [0]>(x)", "has no attribute 'axes'"),
        ("LeakyRelu<alpha = 1>(x)", "needs FLOAT for its attribute 'alpha'"),
    ],
)
def test_node_that_violates_its_schema_is_rejected(node, cause):
    proto = parse_model(f"g (float[2] x, int64[2] n) => (float[2] y) {{ [odd] y = {node} }}")
    for source in proto, proto.SerializeToString():
        with pytest.raises(hal.ModelError, match=f"'odd'.*{cause}"):
            hal.load(source)


def test_incompatible_shapes_raise_model_error():
    proto = parse_model(
        "g (float[2, 4] a, float[3, 2] b) => (float[2, 2] y) { [odd] y = MatMul(a, b) }"
    )
    with pytest.raises(hal.ModelError, match=r"'odd'.*\[2,4\] and \[3,2\]"):
        hal.compile(proto)


def test_false_shape_error_does_not_prevent_fallback(register):
    def fail_compilation(graph, context):
        raise MemoryError

    register(FakePlugin("npu", {"Neg"}, on_compile=fail_compilation))
    text = "g (float[1, N] x) => (float[] y) { a = Neg(x)  y = STFT(a, step, window) }"
    proto = parse_model(text, step=4, window=np.ones(8, np.float32))  # PyTorch omits the last axis.
    with pytest.warns(hal.HalWarning):
        compiled = hal.compile(proto, backends=["npu", "cpu"])
    assert compiled.run(np.ones((1, 32), np.float32))["y"].shape == (1, 7, 5, 2)
