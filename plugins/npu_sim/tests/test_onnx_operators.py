"""Each operator as an ONNX QDQ group: within one quantization step of ONNX, for any tiling."""

import numpy as np
import pytest

from plugins.npu_sim.tests.qdq import (
    Bias,
    Input,
    Weights,
    build_qdq_model,
    run_on_npu,
    run_unoptimized,
)

IMAGE = Input((2, 20, 11, 9))
RAMP = np.arange(-10, 10) / 8
f32 = np.float32
LOOKUP_OP_TYPES = """Abs Ceil Celu Cos Elu Erf Exp Floor Gelu HardSigmoid HardSwish LeakyRelu Mish Neg
Relu Round Selu Sigmoid Sign Sin Softplus Softsign Tanh ThresholdedRelu Identity""".split()  # noqa: SIM905


def create_case(op_type, *operands, **attributes):
    return pytest.param(op_type, operands, attributes, id=op_type)


def create_resize_case(scales=None, sizes=None, transform="half_pixel", data=IMAGE, **attributes):
    scales = None if scales is None else f32(scales)
    attributes["coordinate_transformation_mode"] = transform
    return create_case("Resize", data, None, scales, sizes, **attributes)


CASES = [
    create_case(
        "Conv", IMAGE, Weights((37, 20, 3, 3), 0), Bias(37), pads=[1, 1, 1, 1], activation="Relu"
    ),
    create_case(
        "Conv", IMAGE, Weights((5, 20, 2, 3), 0, False), strides=[2, 3], auto_pad="SAME_LOWER"
    ),
    create_case("Conv", IMAGE, Weights((6, 10, 3, 2)), Bias(6), group=2, dilations=[2, 3]),
    create_case("Conv", IMAGE, Weights((20, 1, 3, 3), 0), Bias(20), group=20, pads=[0, 1, 2, 1]),
    create_case("Conv", IMAGE, Weights((60, 1, 2, 2), 0, False), group=20, strides=[2, 1]),
    create_case("Conv", IMAGE, Weights((3, 20, 1, 1)), f32([1, -2, 3]), pads=[3, 3, 3, 3]),
    create_case(
        "Conv", Input((1, 3, 50)), Weights((8, 3, 5), 0), strides=[2], auto_pad="SAME_UPPER"
    ),
    create_case("Conv", IMAGE, Input((4, 20, 2, 2))),
    create_case(
        "ConvTranspose", IMAGE, Weights((20, 7, 4, 4), 1), Bias(7), strides=[2, 2], pads=[1] * 4
    ),
    create_case("ConvTranspose", IMAGE, Weights((20, 3, 2, 1), 1, False), Bias(3), strides=[3, 2]),
    create_case(
        "ConvTranspose", IMAGE, Weights((20, 3, 3, 3)), group=4, strides=[2, 3], dilations=[2, 2]
    ),
    create_case(
        "ConvTranspose", IMAGE, Weights((20, 2, 3, 3)), strides=[2, 2], output_padding=[1, 1]
    ),
    create_case(
        "ConvTranspose", IMAGE, Weights((20, 2, 3, 3)), strides=[2, 2], auto_pad="SAME_UPPER"
    ),
    create_case(
        "ConvTranspose", IMAGE, Weights((20, 2, 3, 3)), strides=[2, 2], output_shape=[22, 18]
    ),
    create_case("ConvTranspose", Input((1, 4, 9)), Weights((4, 2, 3)), strides=[2]),
    create_case("Gemm", Input((7, 900)), Weights((33, 900), 0), Bias(33), transB=1),
    create_case(
        "Gemm", Input((40, 7)), Weights((40, 5), 1), Bias(5), transA=1, alpha=0.5, beta=2.0
    ),
    create_case("MatMul", Input((2, 3, 5, 40)), Weights((40, 18), 1)),
    create_case("MatMul", Input((2, 1, 5, 40)), Input((3, 40, 6))),
    create_case("MatMul", Weights((5, 40)), Input((2, 40, 6))),
    create_case("MatMul", Input((40,)), Input((3, 40, 30))),
    create_case("MatMul", Input((3, 30, 40)), Input((40,))),
    *(create_case(name, IMAGE, IMAGE) for name in ("Add", "Sub", "Mul", "Max", "Min")),
    create_case("Add", IMAGE, Weights((20, 1, 1), symmetric=False), activation="Relu"),
    create_case("Sub", Input(()), Input((70,))),
    create_case("Mul", Input((2, 1, 4, 1, 3)), Input((3, 1, 5, 1))),
    create_case("Mul", IMAGE, f32(-0.3)),
    create_case("Div", IMAGE, Weights((1,))),
    create_case("Sub", f32([1]), IMAGE),
    create_case("Pow", IMAGE, f32(2)),
    create_case("BatchNormalization", IMAGE, Weights((20,)), *f32([RAMP, RAMP, RAMP**2])),
    create_case(
        "BatchNormalization", Input((9, 20)), *f32([RAMP, RAMP, RAMP, RAMP + 2]), activation="Relu"
    ),
    create_case("PRelu", IMAGE, Weights((20, 1, 1))),
    create_case("MaxPool", IMAGE, kernel_shape=[3, 3], strides=[2, 2], pads=[1, 1, 1, 1]),
    create_case(
        "MaxPool", IMAGE, kernel_shape=[2, 2], strides=[2, 2], dilations=[2, 1], ceil_mode=1
    ),
    create_case("AveragePool", IMAGE, kernel_shape=[3, 2], strides=[2, 1], auto_pad="SAME_UPPER"),
    create_case("AveragePool", IMAGE, kernel_shape=[3, 3], pads=[1] * 4, count_include_pad=1),
    create_case("AveragePool", Input((1, 3, 20)), kernel_shape=[3], strides=[2], ceil_mode=1),
    create_case("GlobalAveragePool", Input((1, 30, 40, 40))),
    create_case("GlobalMaxPool", Input((2, 30, 3, 2))),
    create_case("ReduceMean", IMAGE, [1, -1], keepdims=0),
    create_case("ReduceMean", IMAGE, axes=[2], opset=13),
    create_case("ReduceSum", IMAGE, [0, 2]),
    create_case("ReduceMax", IMAGE, [1]),
    create_case("ReduceMin", IMAGE, keepdims=0),
    create_case("ArgMax", IMAGE, axis=1),
    create_case("ArgMin", Input((300, 100)), axis=-1, keepdims=0, select_last_index=1),
    create_case("ArgMax", Input((30,)), keepdims=0),
    create_case("Softmax", Input((5, 10))),
    create_case("Softmax", IMAGE, axis=1),
    create_case("Softmax", Input((4, 3, 5), 0.5), axis=1, opset=11),
    *(create_case(name, Input((5, 400))) for name in LOOKUP_OP_TYPES),
    create_case("Gelu", IMAGE, approximate="tanh"),
    create_case("Clip", IMAGE, f32(-1), f32(2)),
    create_case("Clip", IMAGE, None, f32(0.5), activation="Relu"),
    create_case("Reshape", IMAGE, [4, -1]),
    create_case("Flatten", IMAGE),
    create_case("Unsqueeze", IMAGE, [0]),
    create_case("Squeeze", Input((3, 1, 50)), [1]),
    create_case("Transpose", IMAGE, perm=[2, 0, 3, 1]),
    create_case("Slice", IMAGE, [1, -1], [100, -100], [1, 3], [3, -2]),
    create_case("Split", IMAGE, [3, 17], axis=1, outputs=2),
    create_case("Concat", IMAGE, Input((2, 3, 11, 9)), Weights((2, 1, 11, 9)), axis=1),
    create_case("Gather", IMAGE, [[0, 5], [-1, 5]], axis=1),
    create_case("Gather", IMAGE, 3, axis=-1),
    create_case("Expand", Input((30, 1)), [2, 30, 4]),
    create_case("Tile", Input((30, 5)), [2, 3]),
    create_case("DepthToSpace", IMAGE, blocksize=2),
    create_case("DepthToSpace", IMAGE, blocksize=2, mode="CRD"),
    create_case("SpaceToDepth", Input((2, 3, 4, 6)), blocksize=2),
    create_case("Pad", IMAGE, [0, 1, 2, -1, 0, 0, -3, 2]),
    *(
        create_case("Pad", IMAGE, [2, 1, 3, 2], None, [2, 3], mode=m)
        for m in ("edge", "reflect", "wrap")
    ),
    create_resize_case([1, 1, 2, 2], transform="asymmetric", nearest_mode="floor"),
    create_resize_case([1, 1, 1.7, 0.6]),
    create_resize_case([1, 2, 1.5, 1], data=Input((1, 5, 4, 19))),
    create_resize_case(sizes=[2, 20, 23, 5], mode="linear"),
    create_resize_case(sizes=[2, 20, 30, 20], mode="linear", transform="align_corners"),
    create_resize_case(sizes=[2, 20, 1, 20], mode="linear", transform="pytorch_half_pixel"),
    create_resize_case(
        [1, 1, 2.5], mode="linear", transform="half_pixel_symmetric", data=Input((1, 9, 7))
    ),
]


@pytest.mark.parametrize(("op_type", "operands", "attributes"), CASES)
@pytest.mark.parametrize("dtype", ["int8", "uint8"])
def test_operator(op_type, operands, attributes, dtype):
    model, inputs = build_qdq_model(op_type, *operands, dtype=dtype, **attributes)
    results = run_on_npu(model, inputs)
    for result, expected in zip(results, run_unoptimized(model, inputs), strict=True):
        assert (result.dtype, result.shape) == (expected.dtype, expected.shape)
        errors = np.abs(result.astype(int) - expected)
        assert errors.max() <= (result.itemsize == 1)
        assert errors.mean() < 0.3
    if dtype == "int8":
        sram_kib = 2 if op_type == "Softmax" else 1  # its table alone takes 1 KiB
        np.testing.assert_equal(run_on_npu(model, inputs, sram_kib=sram_kib), results)
