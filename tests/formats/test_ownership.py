"""A caller's later modifications affect neither a loaded model nor the cache."""

from contextlib import suppress

import ml_dtypes
import numpy as np
import onnx
import onnx_ir as ir
import pytest

import hal
from tests.fakes import FakePlugin, parse_model

SIZE = 512
SIGNATURE = f"g (float[N, {SIZE}] x) => (float[N, {SIZE}] y)"
PLACEHOLDER = "float[1] {0}"
GRAPHS = {
    "initializer": f"{SIGNATURE} <float[1] w = {{0}}> {{ y = Add(x, w) }}",
    "constant": f"{SIGNATURE} {{ w = Constant<value = {PLACEHOLDER}>() y = Add(x, w) }}",
    "subgraph": f"""{SIGNATURE} <bool condition = {{1}}> {{ y = If(condition) <
        then_branch = t () => (float[] a) <float[1] w = {{0}}> {{ a = Add(x, w) }},
        else_branch = e () => (float[] b) {{ b = Neg(x) }}> }}""",
    "function default": f"""{SIGNATURE} {{ y = f.F(x) }}
        <domain: "f", opset_import: ["": 21]> F <bias = {PLACEHOLDER}> (a) => (b) {{
            w = Constant<value: tensor = @bias>() b = Add(a, w) }}""",
}


class ForeignArray:
    """Exposes its memory through `__array__`, as a PyTorch tensor does."""

    def __init__(self, array):
        self.array, self.shape = array, array.shape

    def __array__(self, dtype=None, copy=None):
        return self.array


TENSOR_FACTORIES = {
    "numpy": ir.Tensor,
    "read-only view": lambda array: ir.Tensor(np.broadcast_to(array, array.shape)),
    "foreign": lambda array: ir.Tensor(ForeignArray(array), ir.DataType.FLOAT),
    "lazy": lambda array: ir.LazyTensor(
        lambda: ir.Tensor(array), ir.DataType.FLOAT, ir.Shape(array.shape)
    ),
}


def build_model(location, tensor):
    graph = ir.from_proto(parse_model(GRAPHS[location], domains=', "f": 1'))
    if location == "constant":
        graph.graph[0].attributes["value"] = ir.AttrTensor("value", tensor)
    elif location == "function default":
        (function,) = graph.functions.values()
        function.attributes["bias"] = ir.AttrTensor("bias", tensor)
    else:
        value = next(g.initializers["w"] for g in graph.graphs() if "w" in g.initializers)
        value.const_value, value.shape = tensor, ir.Shape([SIZE])
    return graph


def run_model(source, **options):
    with hal.compile(source, **options) as compiled:
        return np.unique(compiled.run(np.zeros((1, SIZE), np.float32))["y"]).tolist()


@pytest.mark.parametrize("location", GRAPHS)
@pytest.mark.parametrize("tensor_type", TENSOR_FACTORIES)
def test_load_copies_ir_tensors(location, tensor_type):
    weights = np.ones(SIZE, np.float32)
    loaded = hal.load(build_model(location, TENSOR_FACTORIES[tensor_type](weights)))
    weights *= 5
    assert run_model(loaded) == [1]


@pytest.mark.parametrize("location", GRAPHS)
def test_load_reads_external_tensors(tmp_path, location):
    np.ones(SIZE, np.float32).tofile(tmp_path / "w.bin")
    tensor = ir.ExternalTensor(
        "w.bin", 0, None, ir.DataType.FLOAT, shape=ir.Shape([SIZE]), name="w", base_dir=tmp_path
    )
    loaded = hal.load(build_model(location, tensor))
    np.zeros(SIZE, np.float32).tofile(tmp_path / "w.bin")
    assert run_model(loaded) == [1]


def test_compiling_for_a_new_shape_uses_the_original_weights(register):
    weights = np.ones(SIZE, np.float32)
    graph = build_model("initializer", ir.Tensor(weights))
    register(FakePlugin(dynamic_shapes=False))
    with hal.compile(graph, backends="fake") as compiled:
        weights *= 5
        assert np.unique(compiled.run(np.zeros((2, SIZE), np.float32))["y"]).tolist() == [1]


@pytest.mark.parametrize("dtype", [ml_dtypes.int4, ml_dtypes.bfloat16, object])
def test_load_copies_every_element_type(dtype):
    array = np.array([b"a", b"b\0"] if dtype is object else [1, 2], dtype)
    expected = array.tolist()
    graph = ir.from_proto(parse_model("g () => (y) <float[1] w = {0}> { y = Identity(w) }"))
    value = graph.graph.initializers["w"]
    value.const_value = ir.StringTensor(array) if dtype is object else ir.Tensor(array)
    value.dtype, value.shape = value.const_value.dtype, ir.Shape([2])
    loaded = hal.load(graph)
    array[0] = array[1]
    assert loaded.ir.graph.initializers["w"].const_value.numpy().tolist() == expected


def test_load_copies_types_and_ignores_constant_annotations():
    graph = ir.from_proto(parse_model(f"{SIGNATURE} {{ a = Exp(x) y = Neg(a) }}"))
    graph.graph[0].outputs[0].const_value = ir.tensor(np.float32([7]))
    loaded = hal.load(graph)
    graph.graph.inputs[0].dtype = ir.DataType.INT64
    assert run_model(loaded) == [-1]


def test_load_copies_protos_and_buffers():
    proto = parse_model(f"{SIGNATURE} {{ y = Add(x, w) }}", w=np.ones(SIZE, np.float32))
    buffer = bytearray(proto.SerializeToString())
    loaded_models = [hal.load(source) for source in (proto, buffer, memoryview(buffer))]
    loaded_models.append(hal.load(graph := ir.from_proto(proto)))
    proto.graph.initializer[0].raw_data = bytes(4 * SIZE)
    buffer[:] = bytes(len(buffer))
    assert run_model(graph) == [0]
    assert [run_model(loaded) for loaded in loaded_models] == [[1]] * 4


@pytest.mark.parametrize("row_count", [1, 64])  # Small weights stay in the protobuf.
def test_modifying_model_ir_affects_neither_the_model_nor_the_cache(tmp_path, row_count):
    weights = np.ones((row_count, SIZE), np.float32)
    onnx.save(
        parse_model(f"{SIGNATURE} {{ y = Add(x, w) }}", w=weights), path := tmp_path / "m.onnx"
    )
    loaded = hal.load(path, cache=tmp_path)
    value = loaded.ir.graph.initializers["w"]
    with pytest.raises(ValueError, match="read-only"):
        value.const_value.numpy()[...] = 3
    with suppress(AttributeError):
        value.const_value.raw.raw_data = bytes(weights.nbytes)
    value.const_value = ir.Tensor(weights * 5)
    loaded.ir.graph[0].op_type = "Sub"
    assert run_model(loaded, cache=tmp_path) == run_model(path, cache=tmp_path) == [1]
    assert run_model(loaded.ir) == [-5]


def test_webnn_copies_constants():
    context = hal.webnn.create_context()
    builder, weights = hal.webnn.MLGraphBuilder(context), np.ones(4, np.float32)
    constants = builder.constant(weights), builder.constant(context.create_constant_tensor(weights))
    output = builder.add(builder.input("x", [4], "float32"), builder.add(*constants))
    weights *= 5
    graph = builder.build({"y": output})
    assert context.compute(graph, {"x": np.zeros(4, np.float32)})["y"].tolist() == [2] * 4
