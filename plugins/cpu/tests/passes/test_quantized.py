"""Integer products are exact on any x86, and the rewrites for speed change no result."""

import shutil
import subprocess
import sys
from itertools import product

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

import hal
from hal.plugin import run_passes
from hal_cpu.ort import processor
from hal_cpu.ort.session import ort
from hal_cpu.passes.quantized_groups.rewrite import rewrite_quantized_groups
from hal_cpu.passes.signedness import convert_signedness

pytestmark = pytest.mark.skipif(not processor.is_x86(), reason="needs x86")

rng = np.random.default_rng(0)
make_node = helper.make_node
X = rng.integers(200, 256, (8, 64), np.uint8)
W = rng.integers(90, 128, (64, 16), np.int8)  # nearly every pair of products exceeds 32767
SUMS = X.astype(np.int64) @ W
STEP = np.float32(1 << 14)
ROUNDED = np.rint(SUMS / STEP)
SHARED_CONSTANTS = {"one": np.float32(1), "step": STEP, "u0": np.uint8(0), "s0": np.int8(0)}


def build_model(nodes, feed, constants, opset=21):
    inputs = [
        helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(v.dtype), v.shape)
        for n, v in feed.items()
    ]
    used = {name for node in nodes for name in node.input} | {"one", "u0"}
    weights = [numpy_helper.from_array(np.asarray(v), n) for n, v in constants.items() if n in used]
    graph = helper.make_graph(nodes, "g", inputs, [onnx.ValueInfoProto(name="y")], weights)
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def make_dequantize(name, zero=""):
    return make_node("DequantizeLinear", [name, "one", zero][: 2 + bool(zero)], [f"{name}_real"])


def build_product_cases():
    """Return {name: (model, inputs, exact result)} for each form of a uint8 x int8 product."""
    cases = {}
    contrib, q = (
        {"domain": "com.microsoft"},
        make_node("QuantizeLinear", ["r", "step", "u0"], ["y"]),
    )
    linear = ["x", "one", "u0", "w", "one", "s0"]
    image, kernel = X.T.reshape(1, 64, 8, 1), W.T.reshape(16, 64, 1, 1)
    conv_operands = {"x": image, "w": kernel}
    real = np.hstack([X[:, 1:], np.full((8, 1), 255)]).astype(np.float32)

    def add_case(name, nodes, expected, opset=21, **operands):
        operands = {"x": X, "w": W} | operands
        for input_names in ("x", "xw"):
            feed, constants = (
                {n: v for n, v in operands.items() if (n in set(input_names)) == is_input}
                for is_input in (True, False)
            )
            cases[f"{name}, feeding {input_names}"] = (
                build_model(nodes, feed, SHARED_CONSTANTS | constants, opset),
                feed,
                expected,
            )

    def to_nchw(result):
        return result.T.reshape(1, 16, 8, 1)

    pair = [make_dequantize("x", "u0"), make_dequantize("w", "s0")]
    add_case("MatMulInteger", [make_node("MatMulInteger", ["x", "w"], ["y"])], SUMS)
    add_case(
        "MatMulInteger in opset 10",
        [make_node("MatMulInteger", ["x", "w", "u0", "s0"], ["y"])],
        SUMS,
        10,
    )
    add_case("QLinearMatMul", [make_node("QLinearMatMul", [*linear, "step", "u0"], ["y"])], ROUNDED)
    add_case(
        "QLinearConv",
        [make_node("QLinearConv", [*linear, "step", "u0"], ["y"])],
        to_nchw(ROUNDED),
        **conv_operands,
    )
    add_case("QGemm", [make_node("QGemm", linear, ["y"], **contrib)], SUMS)
    add_case(
        "MatMulIntegerToFloat",
        [make_node("MatMulIntegerToFloat", ["x", "w", "one", "one"], ["y"], **contrib)],
        SUMS,
    )
    add_case(
        "DynamicQuantizeMatMul",
        [make_node("DynamicQuantizeMatMul", ["x", "w", "one"], ["y"], **contrib)],
        real @ W,
        x=real,
    )
    add_case("QDQ MatMul", [*pair, make_node("MatMul", ["x_real", "w_real"], ["r"]), q], ROUNDED)
    add_case(
        "QDQ MatMul to float",
        [
            make_dequantize("x"),
            make_dequantize("w"),
            make_node("MatMul", ["x_real", "w_real"], ["y"]),
        ],
        SUMS,
        13,
    )
    add_case("QDQ Gemm", [*pair, make_node("Gemm", ["x_real", "w_real"], ["r"]), q], ROUNDED)
    add_case(
        "QDQ Conv",
        [*pair, make_node("Conv", ["x_real", "w_real"], ["r"]), q],
        to_nchw(ROUNDED),
        **conv_operands,
    )
    transposed_product = [
        make_node("Transpose", ["w_real"], ["k"]),
        make_node("MatMul", ["x_real", "k"], ["r"]),
    ]
    add_case("QDQ with transposed weights", [*pair, *transposed_product, q], ROUNDED, w=W.T.copy())
    signed, low = (X ^ 128).view(np.int8), np.int8(-128)
    nodes = [
        make_dequantize("x", "low"),
        make_dequantize("w", "s0"),
        make_node("MatMul", ["x_real", "w_real"], ["r"]),
    ]
    add_case(
        "int8 QDQ",
        [*nodes, make_node("QuantizeLinear", ["r", "step", "low"], ["y"])],
        ROUNDED - 128,
        x=signed,
        low=low,
    )
    add_case(
        "int8 MatMulInteger",
        [make_node("MatMulInteger", ["x", "w", "low"], ["y"])],
        SUMS,
        x=signed,
        low=low,
    )
    signed_inputs = ["x", "one", "low", "w", "one", "s0", "step", "low"]
    add_case(
        "int8 QLinearMatMul",
        [make_node("QLinearMatMul", signed_inputs, ["y"])],
        ROUNDED - 128,
        x=signed,
        low=low,
    )
    add_case(
        "int8 QLinearConv",
        [make_node("QLinearConv", signed_inputs, ["y"])],
        to_nchw(ROUNDED) - 128,
        x=(image ^ 128).view(np.int8),
        w=kernel,
        low=low,
    )
    add_case(
        "ConvInteger", [make_node("ConvInteger", ["x", "w"], ["y"])], to_nchw(SUMS), **conv_operands
    )
    nodes = [
        make_node("QuantizeLinear", ["w", "one", "s0"], ["k"]),
        make_dequantize("x", "u0"),
        make_dequantize("k", "s0"),
    ]
    add_case(
        "weights quantized in the graph",
        [*nodes, make_node("MatMul", ["x_real", "k_real"], ["r"]), q],
        ROUNDED,
        w=np.float32(W),
    )
    depthwise = [*pair, make_node("Conv", ["x_real", "w_real"], ["r"], group=16), q]
    expected = np.rint((X[0].astype(int)[:, None] * W).sum(0) / STEP).reshape(1, 16, 1, 1)
    add_case(
        "depthwise",
        depthwise,
        expected,
        x=np.tile(X[0].reshape(8, 8), (1, 16, 1, 1)),
        w=W.T.reshape(16, 1, 8, 8),
    )
    return cases


PRODUCTS = build_product_cases()


def apply_passes(proto):
    model = hal.load(proto).ir.clone()
    run_passes(model, [rewrite_quantized_groups, convert_signedness])
    return model


@pytest.fixture(params=[False, True], ids=["with VNNI", "without"])
def saturates(request, monkeypatch):
    if processor.saturates_int8() and not request.param:
        pytest.skip("this processor has no VNNI")
    monkeypatch.setattr(processor, "saturates_int8", lambda: request.param)
    return request.param


def run_on_cpu(model, feed):
    return hal.compile(model, backends=["cpu"], cache=False, threads=1).run(feed)["y"]


@pytest.mark.parametrize("name", PRODUCTS)
def test_products_are_exact(name, saturates):
    model, feed, expected = PRODUCTS[name]
    np.testing.assert_array_equal(run_on_cpu(model, feed), expected)


@pytest.mark.parametrize(("magnitude", "is_safe"), [(64, True), (65, False)])
def test_weights_stay_int8_where_they_cannot_saturate(magnitude, is_safe, saturates):
    model = build_model(
        [make_node("MatMulInteger", ["x", "w"], ["y"])], {"x": X}, {"w": np.full_like(W, magnitude)}
    )
    assert (apply_passes(model).graph[0].inputs[1].dtype == ir.DataType.INT8) == (
        is_safe or not saturates
    )


def test_float_weights_are_not_quantized():
    weights = rng.normal(size=(64, 16)).astype(np.float32)
    nodes = [
        make_dequantize("x", "u0"),
        make_node("Gemm", ["x_real", "w"], ["r"]),
        make_node("QuantizeLinear", ["r", "s", "z"], ["y"]),
    ]
    weights[0, 0] = 500  # quantization would reduce the other weights to a few steps
    feed = {"x": X * (np.arange(64) > 0).astype(np.uint8)}
    model = build_model(
        nodes, feed, SHARED_CONSTANTS | {"w": weights, "s": np.float32(40), "z": np.uint8(128)}
    )
    np.testing.assert_allclose(
        run_on_cpu(model, feed), ReferenceEvaluator(model).run(None, feed)[0], atol=1
    )


def build_group(op_type, x, other_inputs, output_scale=None, **attrs):
    """Return a QDQ group whose scales are powers of two, so that float32 computes it exactly."""
    zero = x.dtype.type(9)
    output_scale = np.float32(output_scale or (2 if op_type != "Conv" else 1024))
    constants = {"s": np.float32(1), "z": zero, "out": output_scale}
    nodes, names = [make_node("DequantizeLinear", ["x", "s", "z"], ["x_real"])], ["x_real"]
    for name, (value, scale, offset) in other_inputs.items():
        constants |= {
            name: value,
            f"{name}_s": scale,
            f"{name}_z": np.full(np.shape(scale), offset, value.dtype),
        }
        nodes.append(
            make_node(
                "DequantizeLinear", [name, f"{name}_s", f"{name}_z"], [f"{name}_real"], axis=0
            )
        )
        names.append(f"{name}_real")
    nodes += [
        make_node(op_type, names, ["r"], **attrs),
        make_node("QuantizeLinear", ["r", "out", "z"], ["y"]),
    ]
    return build_model(nodes, {"x": x}, constants, 13)


def assert_matches_unoptimized(model, x, atol=0):
    session_options = ort.SessionOptions()
    session_options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    (expected,) = ort.InferenceSession(model.SerializeToString(), session_options).run(
        None, {"x": x}
    )
    np.testing.assert_allclose(run_on_cpu(model, {"x": x}), expected, atol=atol)


@pytest.mark.parametrize(
    ("channels", "groups", "outputs", "attrs"),
    [
        (3, 1, 32, {"strides": [2, 2], "pads": [0, 0, 1, 1]}),
        (3, 1, 8, {"pads": [1, 2, 0, 0], "dilations": [2, 1]}),
        (1, 1, 8, {"strides": [1, 2], "pads": [1, 2, 1, 2], "dilations": [1, 2]}),
        (2, 1, 16, {"strides": [3, 4]}),
        (8, 8, 8, {"pads": [1, 1, 1, 1]}),
        (24, 24, 24, {"strides": [2, 2], "pads": [1, 1, 1, 1]}),
        (8, 2, 16, {}),
    ],
)
def test_convolutions_with_merged_pixels_are_exact(channels, groups, outputs, attrs, saturates):
    for dtype, per_channel in product((np.int8, np.uint8), (False, True)):
        x = rng.integers(0, 256, (2, channels, 7, 16)).astype(dtype)
        scale = np.float32(2.0 ** rng.integers(0, 2, outputs) if per_channel else 1)
        weights = rng.integers(0, 256, (outputs, channels // groups, 3, 3)).astype(dtype)
        bias = rng.integers(-9999, 9999, outputs, np.int32)
        other_inputs = {"w": (weights, scale, 100 * (dtype == np.uint8)), "b": (bias, scale, 0)}
        model = build_group("Conv", x, other_inputs, group=groups, **attrs)
        assert_matches_unoptimized(model, x)
        assert ("Reshape" in [item.op_type for item in apply_passes(model).graph]) != saturates


@pytest.mark.parametrize(
    ("zero", "extreme", "copies"), [(120, 200, 0), (120, 255, 1), (0, 255, 1), (255, 0, 1)]
)
def test_zero_point_of_uint8_weights_is_removed(zero, extreme, copies, saturates):
    x = rng.integers(0, 256, (2, 16, 5, 4), np.uint8)
    weights = (zero + rng.integers(-99, 99, (32, 16, 1, 1))).clip(0, 255).astype(np.uint8)
    weights[3, 5] = weights[20, 9] = extreme
    model = build_group("Conv", x, {"w": (weights, np.float32(1), zero)})
    assert_matches_unoptimized(model, x)
    convolutions = [item for item in apply_passes(model).graph if item.op_type == "Conv"]
    assert len(convolutions) == 1 + copies * (not saturates)
    assert convolutions[-1].inputs[1].producer().inputs[2].const_value.numpy() == zero * saturates


@pytest.mark.parametrize("scale", [1e-35, 1e-4, 1e12])
@pytest.mark.parametrize(
    ("op_type", "attrs"),
    [
        ("Add", {}),
        ("Mul", {}),
        ("AveragePool", {"kernel_shape": [2, 2]}),
        ("GlobalAveragePool", {}),
    ],
)
def test_results_saturate_under_any_scale(op_type, attrs, scale):
    x = rng.integers(0, 20, (1, 16, 4, 4), np.uint8)
    other_inputs = {} if "Pool" in op_type else {"c": (x[0, 0] * 9, np.float32(1), 90)}
    assert_matches_unoptimized(build_group(op_type, x, other_inputs, scale, **attrs), x)


@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
def test_means_and_constants_reach_integer_kernels(dtype):
    x = rng.integers(0, 256, (2, 4, 5, 3)).astype(dtype)
    constant = {"c": (np.array([3, 100, 127], dtype), np.float32(2), 20)}
    for model, expected_type in (
        (build_group("ReduceMean", x, {}, axes=[-1, 2], keepdims=0), "GlobalAveragePool"),
        (build_group("ReduceMean", x, {}, axes=[1, 2]), "ReduceMean"),
        (build_group("Sub", x, constant), "Add"),
    ):
        assert_matches_unoptimized(model, x, atol=1)  # ties
        assert expected_type in [item.op_type for item in apply_passes(model).graph]


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("valgrind"), reason="needs valgrind, which hides VNNI")
def test_products_are_exact_on_saturating_kernels(tmp_path, monkeypatch):
    monkeypatch.setattr(processor, "saturates_int8", lambda: True)
    baseline_name = "QLinearMatMul, feeding x"
    models = {name: ir.to_proto(apply_passes(model)) for name, (model, _, _) in PRODUCTS.items()}
    for index, (name, model) in enumerate(
        [(baseline_name, PRODUCTS[baseline_name][0]), *models.items()]
    ):
        onnx.save(model, tmp_path / f"{index}.onnx")
        np.savez(tmp_path / f"{index}.npz", **PRODUCTS[name][1])
    code = (
        "import numpy, onnxruntime as ort\n"
        "session_options = ort.SessionOptions(); session_options.intra_op_num_threads = 1\n"
        f"for n in range({len(models) + 1}):\n"
        "    session = ort.InferenceSession(f'{n}.onnx', session_options)\n"
        "    numpy.save(f'{n}.npy', session.run(None, dict(numpy.load(f'{n}.npz')))[0])"
    )
    command = ["valgrind", "-q", "--tool=none", sys.executable, "-c", code]
    subprocess.run(command, cwd=tmp_path, check=True)
    assert not np.array_equal(np.load(tmp_path / "0.npy"), ROUNDED), "these kernels do not saturate"
    mismatches = [
        n
        for i, n in enumerate(models, 1)
        if not np.array_equal(np.load(tmp_path / f"{i}.npy"), PRODUCTS[n][2])
    ]
    assert mismatches == []
