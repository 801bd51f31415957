import asyncio

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import hal
from hal import webnn
from tests.fakes import FakePlugin

rng = np.random.default_rng(0)


def get_op_types(graph):
    return [node.op_type for node in graph.model.ir.graph]


def test_operands_support_python_operators(context, builder):
    w = rng.standard_normal((2, 2), np.float32)

    def apply_formula(x):
        return (1 + x - x * 2) / (3 - abs(-x)) ** 2 + w @ +x @ w + 2**x + w * (1 / x)

    array = rng.standard_normal((2, 2), np.float32)
    graph = builder.build({"y": apply_formula(builder.input("x", [2, 2]))})
    assert_allclose(context.compute(graph, array)["y"], apply_formula(array), rtol=1e-5)


def test_a_number_that_the_operands_type_cannot_hold_is_rejected(builder):
    x = builder.input("x", [2], "uint8")
    assert (x + 255).data_type == "uint8"
    for number in (0.5, 256, -1):
        with pytest.raises(webnn.ValidationError, match=r"^mul: "):
            x * number


@pytest.mark.parametrize(
    ("args", "expected"),
    [
        ([0.5], np.float32(0.5)),
        ([[1, 2]], np.int32([1, 2])),
        ([np.int64(7)], np.int64(7)),
        ([np.int8([[1, 2], [3, 4]]).T], np.int8([[1, 3], [2, 4]])),
        ([np.arange(2, dtype=">f2")], np.float16([0, 1])),
        ([np.array([0.25]), None, "float16"], np.float16([0.25])),
        ([range(4), [2, 2], "uint8"], np.uint8([[0, 1], [2, 3]])),
        ([np.int32([5, 6]).tobytes(), [2, 1], "int32"], np.int32([[5], [6]])),
        (["float16", 1e9], np.float16("inf")),
        (["int8", -1000], np.int8(-128)),
        (["int8", 2.5], np.int8(2)),
        (["uint32", float("nan")], np.uint32(0)),
        (["uint64", 2**64 - 1], np.uint64(2**64 - 1)),
    ],
)
def test_constant_accepts_each_argument_form(context, builder, args, expected):
    graph = builder.build({"y": builder.identity(builder.constant(*args))})
    assert_array_equal(context.compute(graph)["y"], expected, strict=True)


def test_a_constant_is_copied_at_the_call(context, builder):
    array = np.ones(100, np.float32)
    y = -builder.constant(array)
    array[:] = 5
    assert_array_equal(context.compute(builder.build({"y": y}))["y"], -1)


def test_unused_inputs_and_nodes_are_removed(builder):
    x, unused = builder.input("x", [1]), builder.input("unused", [1])
    builder.exp(unused + 3)
    graph = builder.build({"y": -x})
    assert (list(graph.inputs), get_op_types(graph)) == (["x"], ["Neg"])
    assert not graph.model.ir.graph.initializers


def test_silu_keeps_the_form_that_backends_fuse(context, builder):
    x, array = builder.input("x", [50]), rng.standard_normal(50, np.float32) * 5
    graph = builder.build({"y": builder.sigmoid(x) * x})
    assert get_op_types(graph) == ["Sigmoid", "Mul"]
    assert_allclose(context.compute(graph, array)["y"], array / (1 + np.exp(-array)), atol=1e-5)


def test_colliding_and_non_ascii_names_are_preserved(context, builder):
    state, colliding = builder.input("state", [1]), builder.input("constant_0", [1])
    y = builder.add(state, colliding * 2, label="sum")
    unchanged = builder.cast(state, "float32")
    graph = builder.build({"state": y, "sum:0": y, "state_output": unchanged, "名 前": -y})
    results = context.compute(graph, {"state": [1.0], "constant_0": [2.0]})
    assert list(results.items()) == [("state", 5), ("sum:0", 5), ("state_output", 1), ("名 前", -5)]


def test_the_plan_uses_labels_and_shows_the_fallback(register):
    register(FakePlugin("toy", {"Mul", "Add"}))
    context = webnn.create_context(backends=["toy", "cpu"])
    builder = webnn.MLGraphBuilder(context)
    x = builder.linear(builder.input("x", [2]), alpha=2, beta=1, label="affine")
    graph = builder.build({"y": builder.exp(builder.neg(x, label="affine"))})
    partitions = [(part.backend, part.nodes) for part in graph.plan.partitions]
    assert partitions == [("toy", ["affine"]), ("cpu", ["affine_1", "exp_2"])]
    assert_allclose(context.compute(graph, [0.0, 1.0])["y"], np.exp([-1, -3]), rtol=1e-6)


def test_an_unsupported_operator_error_includes_its_label(register):
    register(FakePlugin("toy", {"Add"}))
    builder = webnn.MLGraphBuilder(webnn.create_context(backends=["toy"]))
    with pytest.raises(hal.UnsupportedError, match="exponential"):
        builder.build({"y": builder.exp(builder.input("x", [1]), label="exponential")})


def build_residual_block(builder, x, weights, layout):
    """Build two convolutions with a skip connection, in `layout`."""
    first, second, shift, variance = weights
    axis = layout.index("c")
    options = {"padding": [1, 1, 1, 1], "input_layout": layout, "filter_layout": "hwio"}
    x = builder.relu(builder.conv2d(x, builder.constant(first), **options))
    y = builder.conv2d(x, builder.constant(second), **options)
    y = builder.batch_normalization(y, *map(builder.constant, (shift, variance)), axis=axis)
    y = builder.clamp(x + y + shift.reshape([-1] + [1] * (3 - axis)), min_value=0)
    return builder.max_pool2d(y, window_dimensions=[2, 2], layout=layout)


def test_nhwc_is_transposed_only_at_the_ends_and_saves_as_onnx(context, tmp_path):
    weights = [*rng.standard_normal((2, 3, 3, 4, 4), np.float32), *rng.random((2, 4), np.float32)]
    image, results = rng.standard_normal((1, 4, 5, 6), np.float32), {}
    for layout, array in (("nchw", image), ("nhwc", image.transpose(0, 2, 3, 1))):
        builder = webnn.MLGraphBuilder(context)
        graph = builder.build(
            {"y": build_residual_block(builder, builder.input("x", array.shape), weights, layout)}
        )
        results[layout] = context.compute(graph, array)["y"]
    assert_allclose(results["nhwc"].transpose(0, 3, 1, 2), results["nchw"], atol=1e-5)
    assert get_op_types(graph).count("Transpose") == 2

    graph.model.save(tmp_path / "block.onnx")
    onnx.checker.check_model(tmp_path / "block.onnx", full_check=True)
    with hal.compile(tmp_path / "block.onnx", backends=["cpu"]) as compiled:
        assert_allclose(compiled.run(array)["y"], results["nhwc"], atol=1e-5)


def test_a_quantized_nhwc_convolution_reaches_the_backend_as_one_operator(register):
    register(FakePlugin("int8", lambda op: op.quantized or op.type == "Transpose"))
    context = webnn.create_context(backends=["int8"])
    builder = webnn.MLGraphBuilder(context)
    image, filter = (rng.integers(-9, 9, s, np.int8) for s in ((1, 2, 2, 4), (1, 1, 4, 3)))
    scales = np.float32([1, 2, 4]).reshape(1, 1, 1, 3)

    def create_parameters(scale):
        scale = np.array(scale, np.float32, ndmin=4)
        return builder.constant(scale), builder.constant(np.zeros(scale.shape, np.int8))

    x = builder.dequantize_linear(builder.input("x", image.shape, "int8"), *create_parameters(0.5))
    w = builder.dequantize_linear(builder.constant(filter), *create_parameters(scales))
    y = builder.relu(builder.conv2d(x, w, input_layout="nhwc", filter_layout="hwio"))
    graph = builder.build({"y": builder.quantize_linear(y, *create_parameters(2))})
    expected = np.rint(image * 0.5 @ (filter * scales)[0, 0] / 2).clip(0, 127)
    assert_array_equal(context.compute(graph, image)["y"], expected)


def test_a_long_chain_needs_no_recursion(context, builder):
    y = builder.input("x", [1], "int32")
    for _ in range(1500):
        y = y + 1
    assert context.compute(asyncio.run(builder.build_async({"y": y})), [5])["y"] == 1505
