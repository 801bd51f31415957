"""Single-operator models with varied options. LiteRT computes their expected outputs."""

import struct
from dataclasses import dataclass
from itertools import product

import numpy as np
from flatbuffers import flexbuffers

from tests.formats.tflite.writer import (
    NONE,
    RELU,
    RELU6,
    RELU_N1_TO_1,
    SAME,
    TANH,
    VALID,
    SubgraphWriter,
    make_constant,
    make_input,
    make_output,
    make_single_op_model,
    make_variable,
)

rng = np.random.default_rng(6)
CASES = []
QUANT_PARAMS = {"int8": (0.03, -7), "uint8": (0.03, 121), "int16": (0.03 / 256, 0)}
BOOLS = (False, True)


@dataclass
class Case:
    op_type: str
    net: SubgraphWriter
    tolerance: int
    """The allowed difference from LiteRT's fixed-point result, in quantization steps."""
    resolver: str


def add_case(
    op_type, inputs, outputs=None, tolerance=None, resolver="BUILTIN_REF", region=None, **options
):
    net = make_single_op_model(op_type, inputs, outputs, **options)
    if region is not None:  # It becomes subgraph 1, with at most one operator.
        body = SubgraphWriter(net)
        pair = list(body.set_inputs(inputs[0].output_spec, inputs[0].output_spec))
        body.set_outputs(body.add_operator(region, pair) if region else pair[1])
    is_quantized = any(net.specs[index].scale is not None for index in net.graph.outputs)
    CASES.append(
        Case(op_type, net, int(is_quantized) if tolerance is None else tolerance, resolver)
    )


def generate_floats(*shape, low=-3.0, high=3.0):
    return rng.uniform(low, high, shape).astype(np.float32)


def generate_integers(dtype, *shape, low=None, high=None):
    limits = np.iinfo(dtype)
    low, high = limits.min + 1 if low is None else low, limits.max if high is None else high
    return rng.integers(low, high, shape, dtype, endpoint=True)


def generate_input(dtype, *shape, low=None):
    """Return a random input. Integers of up to 16 bits are quantized to about -4..4."""
    if dtype in QUANT_PARAMS:
        scale, zero_point = QUANT_PARAMS[dtype]
        return make_input(
            generate_integers(dtype, *shape, low=low and zero_point + round(low / scale)),
            scale,
            zero_point,
        )
    if dtype == "bool":
        return make_input(generate_floats(*shape) > 0)
    if dtype == "float32":
        return make_input(generate_floats(*shape, low=low or -3))
    return make_input(generate_integers(dtype, *shape, low=1 if low else -9, high=9))


def make_scaled_output(dtype, factor=1.0):
    """Return an output whose range is `factor` times that of `generate_input`."""
    scale, zero_point = QUANT_PARAMS.get(dtype, (None, 0))
    return make_output(dtype, scale and scale * factor, zero_point and zero_point + 3)


def generate_weights(mode, shape, axis=0):
    """Return weights and a bias. `mode` is a dtype or "hybrid", with "+" for per-channel scales."""
    count, dtype = shape[axis], mode.rstrip("+")
    if mode == "float32":
        return make_constant(generate_floats(*shape) / 4), make_constant(generate_floats(count))
    scales = generate_floats(count, low=0.002, high=0.004) if "+" in mode else np.float32(0.003)
    if dtype == "uint8":
        weights = make_constant(generate_integers("uint8", *shape), scales, 133)
    else:
        weights = make_constant(generate_integers("int8", *shape), scales, axis=axis)
    if dtype == "hybrid":
        return weights, make_constant(generate_floats(count))
    bias_dtype, bound = ("int64", 10**6) if dtype == "int16" else ("int32", 5000)
    return weights, make_constant(
        generate_integers(bias_dtype, count, low=-bound, high=bound),
        scales * QUANT_PARAMS[dtype][0],
    )


def get_activation_dtype(mode):
    return mode.rstrip("+").replace("hybrid", "float32")


def add_elementwise_cases():
    for op_type in [
        "CEIL",
        "COS",
        "ELU",
        "EXP",
        "FLOOR",
        "NEG",
        "ROUND",
        "SIGN",
        "SIN",
        "SQUARE",
        "ZEROS_LIKE",
        "ABS",
    ]:
        add_case(op_type, [generate_input("float32", 2, 3, 5)])
    add_case("LOGISTIC", [make_input([-17.0, -19.0, -200.0])])
    add_case("ROUND", [make_input([0.5, 1.5, 2.5, -0.5, -1.5])])
    for op_type, dtype in product(("ABS", "NEG", "SIGN", "ZEROS_LIKE"), ["int32"]):
        add_case(op_type, [generate_input(dtype, 7)])
    for op_type, dtype in product(("LOG", "SQRT", "RSQRT"), ("float32", "int8")):
        add_case(op_type, [generate_input(dtype, 2, 9, low=0.2)], make_scaled_output(dtype))
    for op_type, dtype in product(
        ["RELU", "RELU6", "RELU_0_TO_1", "RELU_N1_TO_1", "HARD_SWISH"], ("float32", "int8", "uint8")
    ):
        add_case(op_type, [generate_input(dtype, 2, 3, 4, 5)], make_scaled_output(dtype, 0.7))
    for op_type, dtype in product(("ABS", "ELU", "EXP"), ["int8"]):
        add_case(op_type, [generate_input(dtype, 40)], make_scaled_output(dtype, 2))
    for dtype, zero_point in (("float32", 0), ("int8", -128), ("uint8", 0), ("int16", 0)):
        # LiteRT's 16-bit functions interpolate in a coarse table.
        scale, tolerance = {"float32": (None, 0), "int16": (1 / 32768, 8)}.get(dtype, (1 / 256, 1))
        tanh_scale = scale and max(1 / 128 * (dtype != "int16"), scale)
        add_case(
            "LOGISTIC",
            [generate_input(dtype, 3, 20)],
            make_output(dtype, scale, zero_point),
            tolerance,
        )
        add_case(
            "TANH",
            [generate_input(dtype, 3, 20)],
            make_output(dtype, tanh_scale, 128 * (dtype == "uint8")),
            tolerance,
        )
        for beta in (1.0, 0.4):
            add_case(
                "SOFTMAX",
                [generate_input(dtype, 2, 3, 10)],
                make_output(dtype, scale, zero_point),
                tolerance,
                beta=beta,
            )
        for alpha in (0.1, 1.5):
            add_case(
                "LEAKY_RELU", [generate_input(dtype, 30)], make_scaled_output(dtype), alpha=alpha
            )
    for dtype, approximate in product(("float32", "int8"), BOOLS):
        add_case(
            "GELU", [generate_input(dtype, 50)], make_scaled_output(dtype), approximate=approximate
        )
    for dtype in ("float32", "int8", "uint8"):
        add_case(
            "PRELU",
            [generate_input(dtype, 2, 3, 4, 5), generate_input(dtype, 1, 1, 5)],
            make_scaled_output(dtype, 3),
        )
    add_case(
        "PRELU", [generate_input("float32", 2, 3, 4, 8), make_constant(generate_floats(1, 1, 8))]
    )
    shapes = (((2, 3, 4), (2, 3, 4)), ((2, 1, 4, 3), (5, 1, 1)), ((3, 2), ()))
    for op_type, dtype in product(
        ("ADD", "SUB", "MUL"), ("float32", "int32", "int64", *QUANT_PARAMS)
    ):
        for (a, b), fused in zip(shapes, (NONE, RELU6, RELU), strict=True):
            extra = {} if op_type == "MUL" else {"pot_scale_int16": False}
            inputs = [generate_input(dtype, *a), generate_input(dtype, *b)]
            add_case(
                op_type,
                inputs,
                make_scaled_output(dtype, 2),
                fused_activation_function=fused,
                **extra,
            )
    for op_type, dtype in product(("ADD", "SUB", "MUL"), ("int8", "uint8")):
        add_case(
            op_type,
            [
                generate_input(dtype, 1, 4, 5, 3),
                make_constant(generate_integers(dtype, 3), 0.02, 9),
            ],
            make_scaled_output(dtype, 2),
        )
    for dtype, fused in product(("float32", "int32", "uint8"), (NONE, RELU_N1_TO_1)):
        inputs = [generate_input(dtype, 3, 8), generate_input(dtype, 8, low=1)]
        add_case("DIV", inputs, make_scaled_output(dtype), fused_activation_function=fused)
    for op_type, dtype in product(("FLOOR_DIV", "FLOOR_MOD"), ("float32", "int32")):
        add_case(
            op_type, [generate_input(dtype, 9, 4), make_input(np.array([2, -3, 4, -1], dtype))]
        )
    for op_type, dtype in product(("MAXIMUM", "MINIMUM"), ("float32", "int32", *QUANT_PARAMS)):
        add_case(op_type, [generate_input(dtype, 3, 4), generate_input(dtype, 4)], tolerance=0)
    for dtype in ("float32", "int32", "int8"):
        add_case(
            "SQUARED_DIFFERENCE",
            [generate_input(dtype, 3, 4), generate_input(dtype, 3, 1)],
            make_scaled_output(dtype, 16),
        )
    for op_type, dtype in product(
        ["EQUAL", "NOT_EQUAL", "LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL"],
        ("float32", "int32", "int8"),
    ):
        add_case(
            op_type, [generate_input(dtype, 9, 9), generate_input(dtype, 9)], make_output("bool")
        )
    add_case("EQUAL", [make_input(["a", "bc"]), make_constant(["a", "b"])], make_output("bool"))
    add_case("EQUAL", [generate_input("bool", 9), generate_input("bool", 9)])
    for op_type in ("ADD", "MAXIMUM", "MINIMUM", "MULTIPLY"):
        add_case(
            f"STABLEHLO_{op_type}",
            [generate_input("float32", 3, 4), generate_input("float32", 3, 4)],
        )
    add_case("MAXIMUM", [make_input(generate_floats(9).astype(np.float16)) for _ in range(2)])
    add_case("POW", [generate_input("float32", 3, 4, low=0.1), generate_input("float32", 4)])
    add_case("POW", [generate_input("int32", 5), make_constant([3])])
    ys, xs = zip(*product((0.0, -0.0, 1, -1), repeat=2), strict=True)
    add_case(
        "ATAN2", [make_input([*generate_floats(20), *ys]), make_input([*generate_floats(20), *xs])]
    )
    add_case("ADD_N", [generate_input("float32", 2, 3) for _ in range(3)])
    add_case("LOGICAL_AND", [generate_input("bool", 4, 5), generate_input("bool", 5)])
    add_case("LOGICAL_OR", [generate_input("bool", 4, 5), generate_input("bool", 4, 1)])
    add_case("LOGICAL_NOT", [generate_input("bool", 9)])
    for dtype in ("int8", "int32", "uint32"):
        a = make_input(generate_integers(dtype, 9))
        add_case("BITWISE_XOR", [a, make_input(generate_integers(dtype, 9))])
        add_case("RIGHT_SHIFT", [a, make_input(generate_integers(dtype, 9, low=0, high=7))])
    add_case(
        "RIGHT_SHIFT", [make_input(generate_integers("int32", 4)), make_input([-1, 31, 32, 99])]
    )
    add_case("BITCAST", [generate_input("int32", 9)], make_output("uint32"))
    for dtype in ("float32", "int32", "bool", "int8", "int16"):
        add_case(
            "SELECT",
            [generate_input("bool", 4), generate_input(dtype, 4, 3), generate_input(dtype, 4, 3)],
            generate_input(dtype).output_spec,
            tolerance=0,
        )
        add_case(
            "SELECT_V2",
            [generate_input("bool", 3), generate_input(dtype, 4, 1), generate_input(dtype, 3)],
            generate_input(dtype).output_spec,
            tolerance=0,
        )
    for source, target in product(
        ("float32", "int32", "uint8", "bool"), ("float32", "int64", "bool")
    ):
        add_case("CAST", [generate_input(source, 9)], make_output(target))
    for target in ("uint8", "int16", "int32"):
        add_case(
            "CAST",
            [make_input([-3e9, -4e4, -1.7, 0.9, 255.9, 300.0, 4e4, 3e9, np.inf])],
            make_output(target),
        )
    for dtype in QUANT_PARAMS:
        add_case("QUANTIZE", [generate_input("float32", 40)], make_scaled_output(dtype, 0.5))
        add_case("QUANTIZE", [generate_input(dtype, 40)], make_scaled_output("int8", 0.7))
        add_case("DEQUANTIZE", [generate_input(dtype, 40)], make_output())
    add_case(
        "QUANTIZE",
        [make_input(generate_integers("int32", 9, low=-999, high=999), 0.002)],
        make_scaled_output("int8"),
    )
    add_case("QUANTIZE", [generate_input("int16", 9)], make_output("int32", 1e-4))
    add_case("DEQUANTIZE", [make_input(generate_floats(9).astype(np.float16))], make_output())
    add_case(
        "DEQUANTIZE",
        [make_constant(generate_integers("int8", 2, 3), [0.1, 0.2, 0.3], axis=1)],
        make_output(),
    )
    for bits in (4, 8):
        add_case("FAKE_QUANT", [generate_input("float32", 40)], min=-1.1, max=2.3, num_bits=bits)
    add_case("BUCKETIZE", [generate_input("int32", 20)], boundaries=[-4.0, 0.0, 2.5])


WEIGHT_MODES = ("float32", "hybrid", "hybrid+", "uint8", "int8", "int8+", "int16+")
WINDOWS = (
    {"padding": SAME, "stride_h": 2, "stride_w": 1, "fused_activation_function": RELU6},
    {"padding": VALID, "stride_h": 1, "stride_w": 3, "fused_activation_function": RELU_N1_TO_1},
    {"padding": SAME, "stride_h": 3, "stride_w": 2},
)
DILATED = {
    "padding": SAME,
    "stride_h": 1,
    "stride_w": 1,
    "dilation_h_factor": 2,
    "dilation_w_factor": 3,
}


def add_linear_cases():
    for mode, options in product(WEIGHT_MODES, (*WINDOWS, DILATED)):
        dtype = get_activation_dtype(mode)
        add_case(
            "CONV_2D",
            [generate_input(dtype, 2, 7, 8, 3), *generate_weights(mode, (8, 3, 2, 3))],
            make_scaled_output(dtype),
            **options,
        )
        for multiplier in (1, 2) if mode != "hybrid" else ():
            inputs = [
                generate_input(dtype, 2, 7, 8, 4),
                *generate_weights(mode, (1, 2, 3, 4 * multiplier), 3),
            ]
            add_case(
                "DEPTHWISE_CONV_2D",
                inputs,
                make_scaled_output(dtype),
                depth_multiplier=multiplier,
                **options,
            )
    for mode in ("float32", "int8+"):
        dtype = get_activation_dtype(mode)
        add_case(
            "CONV_2D",
            [generate_input(dtype, 1, 5, 4, 6), *generate_weights(mode, (4, 2, 2, 3))],
            make_scaled_output(dtype),
            **WINDOWS[0],
        )
    for mode, (padding, size) in product(
        ("float32", "hybrid+", "uint8", "int8+", "int16+"),
        ((SAME, (8, 9)), (SAME, (7, 7)), (VALID, (10, 9))),
    ):
        dtype, (weights, bias) = get_activation_dtype(mode), generate_weights(mode, (5, 3, 2, 2))
        inputs = [make_constant([2, *size, 5]), weights, generate_input(dtype, 2, 4, 3, 2), bias][
            : 3 + (size != (7, 7))
        ]
        fused = RELU if padding == SAME else NONE
        add_case(
            "TRANSPOSE_CONV",
            inputs,
            make_scaled_output(dtype),
            padding=padding,
            stride_h=2,
            stride_w=3,
            fused_activation_function=fused,
        )
    for size in ((8, 6), (7, 5)):
        inputs = [
            make_input([1, *size, 5]),
            generate_weights("float32", (5, 4, 3, 2))[0],
            generate_input("float32", 1, 4, 3, 2),
        ]
        add_case("TRANSPOSE_CONV", inputs, make_output(), padding=SAME, stride_h=2, stride_w=2)
    for padding, width, size in ((1, 2, (8, 6)), (2, 3, (9, 7))):
        inputs = [
            generate_input("float32", 1, 4, 3, 2),
            *generate_weights("float32", (5, width, width, 2)),
        ]
        custom = struct.pack("<3i", padding, 2, 2)
        add_case(
            "Convolution2DTransposeBias",
            inputs,
            make_output(shape=(1, *size, 5)),
            resolver="AUTO",
            custom=custom,
        )
    for options, size in zip(WINDOWS, ((6, 8, 5), (7, 6, 14), (5, 12, 10)), strict=True):
        volume, options = generate_input("float32", 2, 3, 4, 5, 2), options | {"stride_d": 2}
        add_case("CONV_3D", [volume, *generate_weights("float32", (2, 3, 2, 2, 4), 4)], **options)
        weights, bias = generate_weights("float32", (2, 3, 2, 4, 2), 3)
        add_case(
            "CONV_3D_TRANSPOSE",
            [make_constant([2, *size, 4]), weights, volume, bias],
            make_output(),
            **options,
        )
    for mode, keep_dims in product(WEIGHT_MODES, BOOLS):
        dtype, (weights, bias) = get_activation_dtype(mode), generate_weights(mode, (5, 8))
        inputs = (
            [generate_input(dtype, 2, 3, 8), weights, bias]
            if keep_dims
            else [generate_input(dtype, 3, 2, 4), weights, None]
        )
        options = {"keep_num_dims": keep_dims, "asymmetric_quantize_inputs": keep_dims}
        add_case(
            "FULLY_CONNECTED",
            inputs,
            make_scaled_output(dtype),
            fused_activation_function=RELU * keep_dims,
            **options,
        )
    add_case(
        "FULLY_CONNECTED",
        [
            generate_input("float32", 2, 8),
            generate_input("float32", 5, 8),
            generate_input("float32", 5),
        ],
    )
    nibbles = make_constant(
        generate_integers("uint8", 20),
        generate_floats(5, low=0.02, high=0.04),
        shape=[5, 8],
        type=17,
    )
    add_case(
        "FULLY_CONNECTED", [generate_input("int8", 3, 8), nibbles, None], make_scaled_output("int8")
    )
    add_case("FULLY_CONNECTED", [generate_input("float32", 3, 8), nibbles, None])
    for dtype, left, right in product(("float32", "int8", "int16"), BOOLS, BOOLS):
        inputs = [
            generate_input(dtype, 2, 1, *(3, 4)[:: 1 - 2 * left]),
            generate_input(dtype, 3, *(4, 5)[:: 1 - 2 * right]),
        ]
        add_case("BATCH_MATMUL", inputs, make_scaled_output(dtype, 8), adj_x=left, adj_y=right)
    symmetric = [
        make_input(generate_integers("int8", *shape), 0.03) for shape in ((2, 3, 4), (4, 5))
    ]
    add_case("BATCH_MATMUL", symmetric, make_output("int32", 0.5), tolerance=0)
    for asymmetric in BOOLS:
        inputs = [generate_input("float32", 2, 3, 8), generate_weights("hybrid", (8, 5))[0]]
        add_case("BATCH_MATMUL", inputs, asymmetric_quantize_inputs=asymmetric)


def add_image_cases():
    for op_type, dtype, options in product(
        ("AVERAGE_POOL_2D", "MAX_POOL_2D"), ("float32", *QUANT_PARAMS), WINDOWS
    ):
        add_case(
            op_type, [generate_input(dtype, 2, 7, 8, 3)], filter_height=3, filter_width=2, **options
        )
    for options in WINDOWS:
        add_case(
            "L2_POOL_2D",
            [generate_input("float32", 2, 7, 8, 3)],
            filter_height=2,
            filter_width=3,
            **options,
        )
    for radius in (1, 5):
        add_case(
            "LOCAL_RESPONSE_NORMALIZATION",
            [generate_input("float32", 1, 2, 3, 7)],
            resolver="BUILTIN_WITHOUT_DEFAULT_DELEGATES",  # The reference kernel omits a channel.
            radius=radius,
            bias=2.0,
            alpha=0.3,
            beta=0.6,
        )
    for op_type, (corners, half_pixel), size in product(
        ("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR"),
        ((False, False), (True, False), (False, True)),
        ((12, 8), (9, 3), (1, 10)),
    ):
        options = {"align_corners": corners, "half_pixel_centers": half_pixel}
        for dtype, make_operand in (
            ("float32", make_constant),
            ("int8", make_constant),
            ("float32", make_input),
        ):
            add_case(op_type, [generate_input(dtype, 2, 6, 4, 3), make_operand(size)], **options)
    for dtype in ("float32", "int8", "int32"):
        add_case("DEPTH_TO_SPACE", [generate_input(dtype, 2, 3, 2, 12)], tolerance=0, block_size=2)
        add_case("SPACE_TO_DEPTH", [generate_input(dtype, 2, 6, 3, 2)], tolerance=0, block_size=3)
        add_case(
            "SPACE_TO_BATCH_ND",
            [
                generate_input(dtype, 2, 5, 4, 3),
                make_constant([2, 3]),
                make_constant([[1, 0], [1, 1]]),
            ],
            tolerance=0,
        )
        add_case(
            "BATCH_TO_SPACE_ND",
            [
                generate_input(dtype, 12, 3, 2, 3),
                make_constant([2, 3]),
                make_constant([[1, 0], [1, 2]]),
            ],
            tolerance=0,
        )
    add_case(
        "SPACE_TO_BATCH_ND",
        [generate_input("float32", 2, 5, 3), make_constant([4]), make_input([[1, 2]])],
    )
    add_case(
        "BATCH_TO_SPACE_ND",
        [generate_input("float32", 8, 2, 3), make_constant([4]), make_input([[1, 0]])],
    )


def add_reduction_cases():
    variants = (([1, 2], False), ([-1, 0, 0], True), (2, False), ([0, 1, 2, 3], False))
    for op_type, dtype in product(
        ("MEAN", "SUM", "REDUCE_MAX", "REDUCE_MIN"), ("float32", "int32", "int8")
    ):
        for axes, keep_dims in variants:
            result = make_scaled_output(dtype, 8) if op_type == "SUM" else None
            add_case(
                op_type,
                [generate_input(dtype, 2, 3, 4, 5), make_constant(axes)],
                result,
                keep_dims=keep_dims,
            )
    add_case(
        "MEAN",
        [generate_input("uint8", 2, 3, 4, 5), make_constant([1, 2])],
        make_scaled_output("uint8", 0.5),
        keep_dims=True,
    )
    add_case("SUM", [generate_input("float32", 2, 3, 4), make_input([1])])
    add_case("SUM", [generate_input("float32", 2, 3), make_constant(np.zeros(0, np.int32))])
    for op_type, dtype in (
        ("REDUCE_PROD", "float32"),
        ("REDUCE_PROD", "int32"),
        ("REDUCE_ANY", "bool"),
        ("REDUCE_ALL", "bool"),
    ):
        for keep_dims in BOOLS:
            add_case(
                op_type, [generate_input(dtype, 9, 3, 2), make_constant([1])], keep_dims=keep_dims
            )
    for op_type, dtype in product(("ARG_MAX", "ARG_MIN"), ("float32", "int32", "uint8", "bool")):
        add_case(
            op_type,
            [generate_input(dtype, 3, 40, 4), make_constant([1])],
            make_output("int32"),
            output_type=2,
        )
        add_case(
            op_type,
            [generate_input(dtype, 3, 5), make_constant(np.int64(-1))],
            make_output("int64"),
            output_type=4,
        )
    add_case("LOG_SOFTMAX", [generate_input("float32", 3, 7)])
    add_case("LOG_SOFTMAX", [generate_input("int8", 3, 7)], make_output("int8", 1 / 16, 127))
    add_case("L2_NORMALIZATION", [make_input(generate_floats(3, 7) * np.float32([[0], [1], [1]]))])
    add_case("L2_NORMALIZATION", [generate_input("int8", 3, 7)], make_output("int8", 1 / 128))
    for dtype, exclusive, reverse in product(("float32", "int32"), BOOLS, BOOLS):
        add_case(
            "CUMSUM",
            [generate_input(dtype, 3, 4, 2), make_constant(-2)],
            exclusive=exclusive,
            reverse=reverse,
        )
    for dtype, make_operand in product(("float32", "int32", "uint8"), (make_constant, make_input)):
        add_case(
            "TOPK_V2",
            [generate_input(dtype, 3, 30), make_operand(6)],
            [generate_input(dtype).output_spec, make_output("int32")],
            tolerance=0,
        )
    for dtype in ("float32", "int32"):
        add_case(
            "UNIQUE",
            [make_input(np.array([3, 1, 3, 2, 1], dtype))],
            [make_output(dtype), make_output("int32")],
        )


def add_data_movement_cases():
    def add_exact_case(op_type, inputs, outputs=None, **options):
        add_case(op_type, inputs, outputs, tolerance=0, **options)

    for dtype in ("float32", "int32", "int8", "int16"):
        data, output_spec = generate_input(dtype, 2, 3, 4, 5), generate_input(dtype).output_spec
        add_exact_case("RESHAPE", [data, make_constant([4, -1, 2])])
        add_exact_case("TRANSPOSE", [data, make_constant([2, 0, -1, 1])])
        add_exact_case("TRANSPOSE", [data, make_constant([0, 2, 3, 1])])
        add_exact_case("CONCATENATION", [data, generate_input(dtype, 2, 3, 1, 5)], axis=-2)
        add_exact_case("PACK", [data, generate_input(dtype, 2, 3, 4, 5)], values_count=2, axis=-1)
        add_exact_case(
            "UNPACK", [data], [generate_input(dtype).output_spec for _ in range(3)], num=3, axis=-3
        )
        add_exact_case(
            "SPLIT",
            [make_constant(-2), data],
            [generate_input(dtype).output_spec for _ in range(2)],
            num_splits=2,
        )
        add_exact_case(
            "SPLIT_V",
            [data, make_constant([1, -1, 2]), make_constant(3)],
            [generate_input(dtype).output_spec for _ in range(3)],
            num_splits=3,
        )
        pads = [[0, 1], [2, 0], [1, 3], [0, 0]]
        for make_operand in (make_constant, make_input):
            add_exact_case("PAD", [data, make_operand(pads)])
            add_exact_case("SLICE", [data, make_operand([1, 0, 2, 1]), make_operand([1, -1, 2, 3])])
            add_exact_case("GATHER", [data, make_operand([[2, 0], [1, 1]])], axis=-2)
            add_exact_case("BROADCAST_TO", [generate_input(dtype, 3, 1), make_operand([2, 3, 4])])
            add_exact_case("FILL", [make_operand([2, 3]), generate_input(dtype)], output_spec)
        add_exact_case("PADV2", [data, make_constant(pads), generate_input(dtype, 1)])
        for mode in (0, 1):
            add_exact_case("MIRROR_PAD", [data, make_constant(pads)], mode=mode)
        add_exact_case("REVERSE_V2", [data, make_constant([1, 2])])
        add_exact_case("GATHER_ND", [data, make_input([[1, 2], [0, 1], [1, 0]])])
    for dtype in ("float32", "int32", "int8", "bool"):
        add_exact_case("TILE", [generate_input(dtype, 2, 3), make_input([2, 3])])
        add_exact_case(
            "DYNAMIC_UPDATE_SLICE",
            [generate_input(dtype, 2, 5, 4), generate_input(dtype, 2, 2, 3), make_input([1, 2, 9])],
        )
        add_exact_case(
            "SCATTER_ND",
            [make_input([[3], [0], [3]]), generate_input(dtype, 3, 2), make_constant([5, 2])],
            generate_input(dtype).output_spec,
        )
    add_case(
        "CONCATENATION",
        [generate_input("uint8", 2, 3), make_input(generate_integers("uint8", 2, 2), 0.02, 9)],
        make_scaled_output("uint8"),
        axis=1,
    )
    data = generate_input("float32", 2, 3, 4, 5)
    add_exact_case("RESHAPE", [data], new_shape=[6, -1])
    add_exact_case("RESHAPE", [data, make_input([-1, 5])])
    add_exact_case("RESHAPE", [generate_input("float32", 1)], new_shape=[0])
    add_exact_case("SQUEEZE", [generate_input("float32", 1, 3, 1)])
    add_exact_case("SQUEEZE", [generate_input("int8", 1, 3, 1)], squeeze_dims=[-1])
    add_exact_case(
        "SPLIT_V",
        [data, make_input([-1, 1]), make_constant(1)],
        [make_output(), make_output()],
        num_splits=2,
    )
    add_exact_case("GATHER", [make_constant(["a", "", "bc"]), make_input([2, 0, 1])])
    for axis in (0, -1, 2):
        add_exact_case("EXPAND_DIMS", [data, make_constant(axis)])
    for axis, batch in ((1, 1), (2, 1), (3, 2), (2, -1)):
        add_exact_case(
            "GATHER",
            [data, make_input(generate_integers("int64", 2, 3, 2, low=0, high=2))],
            axis=axis,
            batch_dims=batch,
        )
    for make_operand, (begin, end, strides, masks) in product(
        (make_constant, make_input),
        (
            ([0, 1, 3, -1], [2, 9, 0, -9], [1, 1, -2, -1], {}),
            ([1, 1], [0, 1], [1, -1], {"begin_mask": 2, "end_mask": 3}),
            ([1, -1, 1], [2, 0, 3], [1, 1, 1], {"shrink_axis_mask": 3}),
            (
                [1, 0, 0, 1],
                [2, 0, 0, 4],
                [1, 1, 1, 2],
                {"ellipsis_mask": 2, "new_axis_mask": 4, "shrink_axis_mask": 1},
            ),
            (
                [0, 0, 2],
                [0, 0, 3],
                [1, 1, 1],
                {"new_axis_mask": 1, "ellipsis_mask": 2, "shrink_axis_mask": 4},
            ),
        ),
    ):
        add_exact_case(
            "STRIDED_SLICE",
            [data, make_operand(begin), make_operand(end), make_constant(strides)],
            **masks,
        )
    sizes, ones = make_constant([1, 2, 2, 2]), make_constant([1] * 4)
    add_exact_case("STRIDED_SLICE", [data, make_constant([0, 1, 1, 2]), sizes, ones], offset=True)
    for make_operand in (make_constant, make_input):
        starts = make_operand([1, -2, -9, -3])
        add_exact_case("STRIDED_SLICE", [data, starts, sizes, ones], offset=True, begin_mask=1)
    add_exact_case("STRIDED_SLICE", [data, ones, ones, ones])
    add_exact_case("REVERSE_SEQUENCE", [data, make_input([4, 1, 2])], seq_dim=3, batch_dim=1)
    add_exact_case("BROADCAST_ARGS", [make_input([3, 1, 4]), make_input([5, 1])])
    add_exact_case("SHAPE", [data], make_output("int64"), out_type=4)
    add_exact_case("RANK", [data], make_output("int32"))
    for make_operand, limits in product(
        (make_constant, make_input), ((2, 11, 3), (5.0, -1.0, -1.5))
    ):
        add_exact_case("RANGE", [make_operand(limit) for limit in limits])
    for axis, on in ((-1, 2.5), (0, 7), (1, True)):
        add_exact_case(
            "ONE_HOT",
            [
                make_input([[0, 2], [-1, 5]]),
                make_constant(3),
                make_constant(on),
                make_constant(type(on)()),
            ],
            make_constant(on).output_spec,
            axis=axis,
        )
    add_exact_case("MATRIX_DIAG", [generate_input("float32", 2, 3)])
    for shape in ((3, 4), (4, 3)):
        add_exact_case(
            "MATRIX_SET_DIAG", [generate_input("int32", 2, *shape), generate_input("int32", 2, 3)]
        )
    for dtype in ("bool", "int32"):
        add_exact_case("WHERE", [generate_input(dtype, 4, 5)], make_output("int64"))
    add_exact_case(
        "SPARSE_TO_DENSE",
        [
            make_input([[0, 1], [2, 2]]),
            make_constant([3, 4]),
            generate_input("float32", 2),
            make_constant(9.0),
        ],
        make_output(),
    )
    add_exact_case(
        "SPARSE_TO_DENSE",
        [make_input([1, 3]), make_input([5]), make_constant(4), make_constant(-1)],
    )
    add_exact_case("SEGMENT_SUM", [generate_input("float32", 4, 3), make_input([0, 0, 1, 2])])
    for name, dtype in product(("SUM", "PROD", "MAX", "MIN"), ("float32", "int32")):
        add_exact_case(
            f"UNSORTED_SEGMENT_{name}",
            [generate_input(dtype, 5, 2), make_input([2, 0, -1, 2, 1]), make_constant([3])],
        )
    for table in (
        make_constant(generate_floats(5, 4)),
        generate_weights("hybrid", (5, 4))[0],
        generate_weights("hybrid+", (5, 4))[0],
    ):
        add_exact_case("EMBEDDING_LOOKUP", [make_input([4, 0, 4]), table], make_output())


def add_stablehlo_cases():
    data = generate_input("float32", 4, 5, 3)
    for starts, vector_axis, axes, sizes, collapsed, window_axes in (
        ([[1], [9], [-2]], 1, [0], [1, 5, 3], [0], [1, 2]),
        ([[2, 0], [1, 7]], 0, [2, 0], [2, 3, 1], [2], [0, 2]),
        ([[[3], [0], [1]], [[2], [2], [4]]], 2, [1], [4, 2, 3], [], [0, 1, 4]),
    ):
        rank = len(window_axes) + np.ndim(starts) - 1
        options = {"index_vector_dim": vector_axis, "start_index_map": axes, "slice_sizes": sizes}
        options |= {"collapsed_slice_dims": collapsed, "offset_dims": window_axes}
        add_case(
            "STABLEHLO_GATHER", [data, make_input(starts)], make_output(shape=[1] * rank), **options
        )
    for region, starts, vector_axis, axes, shape, window_axes, inserted in (
        ("", [[4], [1], [5], [-1]], 1, [1], (4, 4, 3), [0, 2], [1]),
        ("STABLEHLO_ADD", [[1, 1, 2], [3, 3, 0]], 0, [2, 0], (2, 3, 2), [0, 2], [2]),
        ("STABLEHLO_MAXIMUM", [[0, 1, 2], [0, 1, 2]], 1, [0, 1, 2], (2,), [], [0, 1, 2]),
        ("STABLEHLO_MULTIPLY", [[8]], 1, [0], (1, 5, 3), [1, 2], [0]),
    ):
        options = {"index_vector_dim": vector_axis, "scatter_dims_to_operand_dims": axes}
        options |= {"update_window_dims": window_axes, "inserted_window_dims": inserted}
        inputs = [data, make_input(starts), generate_input("float32", *shape)]
        add_case(
            "STABLEHLO_SCATTER",
            inputs,
            region=region,
            update_computation_subgraph_index=1,
            **options,
        )
    for dtype in ("float32", "int32"):
        edges = {"edge_padding_low": [1, -2, 0], "edge_padding_high": [0, 3, -1]}
        add_case(
            "STABLEHLO_PAD",
            [generate_input(dtype, 4, 5, 3), generate_input(dtype)],
            interior_padding=[0, 2, 1],
            **edges,
        )
        add_case(
            "DILATE",
            [generate_input(dtype, 4, 5, 3), make_constant([2, 1, 3]), generate_input(dtype)],
        )
    names = ("window_dimensions", "window_strides", "window_dilations", "base_dilations", "padding")
    for region, initial, values in (
        ("STABLEHLO_MAXIMUM", -9.0, ([2, 2, 1], [2, 1, 2], [1, 2, 1], [1, 1, 1], [0] * 6)),
        ("STABLEHLO_ADD", 0.0, ([1, 5, 2], [1, 1, 1], [1, 1, 1], [2, 1, 1], [0, -1, 4, 0, 1, 1])),
        ("ADD", 0.5, ([2, 1, 1], [1, 1, 1], [1, 1, 1], [1, 1, 2], [1, 0, 0, 0, 0, 0])),
    ):
        options = dict(zip(names, values, strict=True), body_subgraph_index=1)
        add_case(
            "STABLEHLO_REDUCE_WINDOW", [data, make_constant(initial)], region=region, **options
        )


def generate_lstm_weights(coupled=False, peepholes=False, projected=False):
    def generate_gates(count, *shape, has_input_gate=True):
        return [
            make_constant(generate_floats(*shape) / 2) if has_input_gate or gate else None
            for gate in range(count)
        ]

    width = 3 if projected else 4
    weights = [
        *generate_gates(4, 4, 5, has_input_gate=not coupled),
        *generate_gates(4, 4, width, has_input_gate=not coupled),
    ]
    weights += generate_gates(3, 4, has_input_gate=not coupled) if peepholes else [None] * 3
    weights += generate_gates(4, 4, has_input_gate=not coupled)
    weights += [*generate_gates(1, 3, 4), *generate_gates(1, 3)] if projected else [None] * 2
    return weights, [make_variable((2, width)), make_variable((2, 4))]


def add_recurrent_cases():
    variants = (
        ({}, {}),
        ({}, {"cell_clip": 0.7}),
        ({"coupled": True, "peepholes": True}, {"cell_clip": 10.0}),
        ({"peepholes": True, "projected": True}, {"proj_clip": 0.8}),
        ({}, {"fused_activation_function": RELU6}),
    )
    for (variant, options), time_major in zip(
        variants, (False, True, False, True, False), strict=True
    ):
        options = {"fused_activation_function": TANH} | options
        sequence = generate_input("float32", *((6, 2, 5) if time_major else (2, 6, 5)))
        (weights, states), (backward_weights, backward_states) = (
            generate_lstm_weights(**variant),
            generate_lstm_weights(**variant),
        )
        add_case("LSTM", [generate_input("float32", 2, 5), *weights, *states], **options)
        add_case(
            "UNIDIRECTIONAL_SEQUENCE_LSTM",
            [sequence, *weights, *states],
            time_major=time_major,
            **options,
        )
        inputs = [sequence, *weights, *backward_weights, *states, *backward_states, *[None] * 9]
        outputs = [make_output()] if time_major else [make_output(), make_output()]
        add_case(
            "BIDIRECTIONAL_SEQUENCE_LSTM",
            inputs,
            outputs,
            time_major=time_major,
            merge_outputs=time_major,
            **options,
        )
    for clip in (0.05, 1.0, 1.5, 10.0):  # Clips in the first step, in later steps, and never.
        weights, states = generate_lstm_weights()
        inputs, options = (
            [generate_input("float32", 2, 20, 5), *weights, *states],
            {"cell_clip": clip},
        )
        add_case("UNIDIRECTIONAL_SEQUENCE_LSTM", inputs, fused_activation_function=TANH, **options)
    for asymmetric in BOOLS:
        options = {"fused_activation_function": TANH, "asymmetric_quantize_inputs": asymmetric}
        weights, states = generate_lstm_weights(projected=asymmetric)
        weights = [
            generate_weights("hybrid", w.shape)[0] if w and len(w.shape) == 2 else w
            for w in weights
        ]
        add_case(
            "UNIDIRECTIONAL_SEQUENCE_LSTM",
            [generate_input("float32", 2, 6, 5), *weights, *states],
            **options,
        )
        weights = [generate_weights("hybrid", (4, 5))[0], *generate_weights("hybrid", (4, 4))]
        add_case(
            "RNN", [generate_input("float32", 2, 5), *weights, make_variable((2, 4))], **options
        )
        add_case(
            "SVDF",
            [generate_input("float32", 2, 5), *weights, make_variable((2, 16))],
            rank=1,
            **options,
        )
    memory = [
        make_constant(generate_integers("int16", 4, 3), 2e-5),
        None,
        make_variable((2, 12), "int16", 2e-4),
    ]
    inputs = [generate_input("int8", 2, 5), generate_weights("int8", (4, 5))[0], *memory]
    add_case("SVDF", inputs, make_scaled_output("int8"), rank=2, fused_activation_function=RELU)
    weights, states = generate_lstm_weights(peepholes=True)
    inputs = [
        generate_input("float32", 2, 6, 5),
        *weights,
        *states,
        *(make_constant(generate_floats(4)) for _ in range(4)),
    ]
    add_case("UNIDIRECTIONAL_SEQUENCE_LSTM", inputs, fused_activation_function=TANH)
    for time_major, fused in ((False, TANH), (True, RELU)):
        a, b = (
            [make_constant(generate_floats(*s) / 4) for s in ((4, 5), (4, 4), (4,))]
            + [make_variable((2, 4))]
            for _ in "ab"
        )
        sequence = generate_input("float32", *((6, 2, 5) if time_major else (2, 6, 5)))
        options = {"fused_activation_function": fused}
        add_case("RNN", [generate_input("float32", 2, 5), *a], **options)
        add_case("UNIDIRECTIONAL_SEQUENCE_RNN", [sequence, *a], time_major=time_major, **options)
        outputs = [make_output()] if time_major else [make_output(), make_output()]
        inputs = [sequence, *a, *b, None, None, None]
        add_case(
            "BIDIRECTIONAL_SEQUENCE_RNN",
            inputs,
            outputs,
            time_major=time_major,
            merge_outputs=time_major,
            **options,
        )
    for rank, fused in ((1, NONE), (2, RELU)):
        weights = [
            make_constant(generate_floats(*shape)) for shape in ((6, 5), (6, 3), (6 // rank,))
        ]
        add_case(
            "SVDF",
            [generate_input("float32", 2, 5), *weights, make_variable((2, 18))],
            rank=rank,
            fused_activation_function=fused,
        )


def add_detection_cases():
    corners = generate_floats(30, 2, low=0, high=1)
    boxes = make_input(np.hstack([corners, corners + generate_floats(30, 2, low=0.2, high=0.6)]))
    for max_outputs, min_score in ((5, 0.1), (25, 0.5)):
        inputs = [
            boxes,
            make_input(generate_floats(30, low=0, high=1)),
            make_constant(max_outputs),
            make_constant(0.3),
            make_constant(min_score),
        ]
        add_case("NON_MAX_SUPPRESSION_V4", inputs, [make_output("int32"), make_output("int32")])
        add_case(
            "NON_MAX_SUPPRESSION_V5",
            [*inputs, make_constant(0.0)],
            [make_output("int32"), make_output(), make_output("int32")],
        )
    anchors = np.hstack(
        [generate_floats(60, 2, low=0, high=1), generate_floats(60, 2, low=0.2, high=0.5)]
    )
    options = {"max_detections": 6, "nms_score_threshold": 0.4, "nms_iou_threshold": 0.3}
    options |= {"y_scale": 10.0, "x_scale": 8.0, "h_scale": 5.0, "w_scale": 4.0, "num_classes": 3}
    for use_regular_nms, max_classes, columns in ((False, 1, 4), (False, 2, 3), (True, 1, 4)):
        variant = {
            "use_regular_nms": use_regular_nms,
            "max_classes_per_detection": max_classes,
            "detections_per_class": 3,
        }
        inputs = [
            generate_input("float32", 1, 60, 4),
            make_input(generate_floats(1, 60, columns, low=0, high=1)),
            make_constant(anchors),
        ]
        custom = flexbuffers.Dumps(options | variant)
        add_case(
            "TFLite_Detection_PostProcess", inputs, [make_output() for _ in range(4)], custom=custom
        )


for add_cases in (
    add_elementwise_cases,
    add_linear_cases,
    add_image_cases,
    add_reduction_cases,
    add_data_movement_cases,
    add_recurrent_cases,
    add_stablehlo_cases,
    add_detection_cases,
):
    add_cases()
