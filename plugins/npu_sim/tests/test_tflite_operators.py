"""Generated TFLite operators: int8 must equal TFLite Micro, and uint8 LiteRT's reference kernels."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from plugins.npu_sim.tests.oracles import load_litert_reference, load_tflite_micro
from plugins.npu_sim.tests.qdq import run_on_npu
from tests.formats.tflite.writer import VALID, TensorSpec, make_constant, make_single_op_model


def create_spec(shape, dtype, scale=None, zero_point=0):
    return TensorSpec(dtype, tuple(shape), scale=scale, zero_point=zero_point)


def create_int32_constant(*values):
    return make_constant(np.int32(values))


class SpecGenerator:
    """Generates random shapes, scales and weights for one dtype."""

    def __init__(self, dtype, seed):
        self.dtype, self.rng, self.low = dtype, np.random.default_rng(seed), np.iinfo(dtype).min

    def draw_integer(self, low, high):
        return int(self.rng.integers(low, high, endpoint=True))

    def create_values(self, shape):
        return self.rng.integers(self.low, self.low + 256, shape).astype(self.dtype)

    def create_input(self, spec):
        if spec.scale:
            return self.create_values(spec.shape)
        return np.float32(self.rng.integers(-400, 400, spec.shape) / 64)  # half are ties

    def create_tensor(self, shape, scale=0.04):
        zero_point = self.low + self.draw_integer(60, 190)
        return create_spec(shape, self.dtype, scale * self.rng.uniform(0.5, 2), zero_point)

    def create_image(self):
        return self.create_tensor(
            (
                self.draw_integer(1, 2),
                self.draw_integer(7, 14),
                self.draw_integer(7, 14),
                self.draw_integer(1, 35),
            )
        )

    def create_constant(self, shape, scale=0.04):
        return replace(
            self.create_tensor(shape, scale), value=self.create_values(shape), is_constant=True
        )

    def create_layer(self, x, shape, axis, depth, out):
        """Return the weights, the bias and the output of a layer."""
        weights, count = self.create_constant(shape, 0.01), shape[axis]
        if self.dtype == "int8":
            scales = self.rng.uniform(0.005, 0.02, count if self.draw_integer(0, 2) else 1)
            weights = replace(
                weights, scale=scales, zero_point=0, axis=axis, value=weights.value.clip(-127)
            )
        data = self.rng.integers(-9000, 9000, count)
        bias = make_constant(np.int32(data), x.scale * weights.scale)
        return weights, bias, self.create_tensor((*out, count), x.scale * depth**0.5)

    def create_window(self, x, dilated=True):
        """Return the kernel shape, the output's first three sizes, and the operator's options."""
        kernel = [self.draw_integer(1, 4), self.draw_integer(1, 3)]
        strides = [self.draw_integer(1, 3), self.draw_integer(1, 2)]
        dilations = [self.draw_integer(1, 1 + dilated), self.draw_integer(1, 1 + dilated)]
        padding = self.draw_integer(0, 1)
        out = [
            -(-(size - (k - 1) * dilation * (padding == VALID)) // stride)
            for size, k, stride, dilation in zip(
                x.shape[1:3], kernel, strides, dilations, strict=True
            )
        ]
        fields = {"padding": padding, "strideH": strides[0], "strideW": strides[1]}
        if dilated:
            fields |= {"dilationHFactor": dilations[0], "dilationWFactor": dilations[1]}
        return kernel, (x.shape[0], *out), fields | self.create_activation()

    def create_activation(self):
        return {"fusedActivationFunction": self.draw_integer(0, 3)}


def create_conv(generator):
    x = generator.create_image()
    kernel, out, fields = generator.create_window(x)
    shape = (generator.draw_integer(1, 40), *kernel, x.shape[3])
    *constants, y = generator.create_layer(x, shape, 0, np.prod(shape[1:]), out)
    return "CONV_2D", [x, *constants], y, fields


def create_depthwise(generator):
    x, multiplier = generator.create_image(), generator.draw_integer(1, 2)
    kernel, out, fields = generator.create_window(x)
    *constants, y = generator.create_layer(
        x, (1, *kernel, x.shape[3] * multiplier), 3, np.prod(kernel), out
    )
    fields["depthMultiplier"] = multiplier
    return "DEPTHWISE_CONV_2D", [x, *constants], y, fields


def create_transpose_conv(generator):
    x = generator.create_image()
    k = generator.draw_integer(1, 4)
    stride = generator.draw_integer(1, 3)
    padding = generator.draw_integer(0, 1)
    out = [x.shape[0], *(n * stride + max(k - stride, 0) * padding for n in x.shape[1:3])]
    weights, bias, y = generator.create_layer(
        x, (generator.draw_integer(1, 20), k, k, x.shape[3]), 0, x.shape[3], out
    )
    fields = {"padding": padding, "strideH": stride, "strideW": stride}
    return "TRANSPOSE_CONV", [create_int32_constant(*y.shape), weights, x, bias], y, fields


def create_fully_connected(generator):
    x = generator.create_tensor((generator.draw_integer(1, 20), generator.draw_integer(1, 300)))
    *constants, y = generator.create_layer(
        x, (generator.draw_integer(1, 70), x.shape[1]), 0, x.shape[1], x.shape[:1]
    )
    return "FULLY_CONNECTED", [x, *constants], y, generator.create_activation()


def create_batch_matmul(generator):
    m, k, n = (generator.draw_integer(1, 40) for _ in range(3))
    inputs = [generator.create_tensor((2, 3, m, k)), generator.create_tensor((1, 3, n, k))]
    return "BATCH_MATMUL", inputs, generator.create_tensor((2, 3, m, n), 1), {"adjY": True}


def create_binary(name, generator):
    x = generator.create_image()
    other = [
        generator.create_tensor(x.shape),
        generator.create_constant(x.shape[-1:]),
        generator.create_tensor((1, x.shape[1], 1, 1)),
    ]
    inputs = [x, other[generator.draw_integer(0, 2)]]
    return name, inputs, generator.create_tensor(x.shape, 0.07), generator.create_activation()


def create_min_max(name, generator):
    x = generator.create_image()
    return name, [x, x], x, {}


def create_prelu(generator):
    x = generator.create_image()
    return (
        "PRELU",
        [x, generator.create_constant((1, 1, x.shape[3]), 0.01)],
        generator.create_tensor(x.shape),
        {},
    )


def create_pool(name, generator):
    x = generator.create_image()
    kernel, out, fields = generator.create_window(x, dilated=False)
    fields |= {"filterHeight": kernel[0], "filterWidth": kernel[1]}
    return name, [x], replace(x, shape=(*out, x.shape[3])), fields


def create_reduce(name, generator):
    x, keep_dims = generator.create_image(), generator.draw_integer(0, 1)
    axes = [(1, 2), (1, 2), (3,), (0, 2)][generator.draw_integer(0, 3)]
    shape = np.empty(x.shape, bool).any(axes, keepdims=bool(keep_dims)).shape
    keeps_quantization = name == "REDUCE_MAX" or not generator.draw_integer(0, 2)
    y = (
        replace(x, shape=shape)
        if keeps_quantization
        else generator.create_tensor(shape, 0.02 if name == "MEAN" else 0.5)
    )
    return name, [x, create_int32_constant(*axes)], y, {"keepDims": keep_dims}


def create_softmax(generator):
    x = generator.create_tensor(
        (generator.draw_integer(50, 99), generator.draw_integer(2, 60)),
        10 ** generator.rng.uniform(-2, 0),
    )
    y = create_spec(x.shape, x.dtype, 1 / 256, generator.low)
    return "SOFTMAX", [x], y, {"beta": [1, 0.5][generator.draw_integer(0, 1)]}


def create_unary(name, generator, **fields):
    x = generator.create_tensor((8, 400), 10 ** generator.rng.uniform(-2, -0.7))
    step = x.scale * 2.0 ** generator.draw_integer(-1, 3)
    fixed = {"LOGISTIC": (1 / 256, generator.low), "TANH": (1 / 128, generator.low + 128)}
    y = (
        create_spec(x.shape, x.dtype, *fixed[name])
        if name in fixed
        else generator.create_tensor(x.shape, step)
    )
    if name == "RELU6" and x.dtype == "int8":  # TFLite Micro's does not change the scale
        y = x
    return name, [x], y, fields


def create_square_root(generator):
    name, (x,), y, fields = create_unary("SQRT", generator)
    return name, [replace(x, zero_point=generator.low)], y, fields  # LiteRT rejects negative values


def create_divide(generator):
    x, divisor = generator.create_tensor((8, 400)), generator.create_constant((1,))
    divisor = replace(
        divisor,
        zero_point=generator.low
        + (divisor.value.item() - generator.low + generator.draw_integer(1, 255)) % 256,
    )
    size = abs(divisor.value.item() - divisor.zero_point) * divisor.scale
    return (
        "DIV",
        [x, divisor],
        generator.create_tensor(x.shape, x.scale / size),
        generator.create_activation(),
    )


def create_requantize(generator):
    name, inputs, y, fields = create_unary("QUANTIZE", generator)
    return (
        name,
        inputs,
        replace(y, dtype="int8", zero_point=generator.draw_integer(-50, 50)),
        fields,
    )


def create_quantize(generator):
    y = generator.create_tensor((8, 400), 2**-5)
    return "QUANTIZE", [create_spec(y.shape, "float32")], replace(y, scale=2**-5), {}


def create_dequantize(generator):
    return "DEQUANTIZE", [generator.create_tensor((8, 400))], create_spec((8, 400), "float32"), {}


def create_resize(name, generator):
    x, mode = generator.create_image(), generator.draw_integer(0, 2)
    size = [
        n * 2 if generator.draw_integer(0, 1) else generator.draw_integer(2, 30)
        for n in x.shape[1:3]
    ]
    y = replace(x, shape=(x.shape[0], *size, x.shape[3]))
    fields = {"alignCorners": mode == 1, "halfPixelCenters": mode == 2}
    return name, [x, create_int32_constant(*size)], y, fields


def create_pad(generator):
    x, widths = generator.create_image(), generator.rng.integers(0, 3, (4, 2))
    y = replace(x, shape=tuple(x.shape + widths.sum(1)))
    return "PAD", [x, make_constant(np.int32(widths))], y, {}


def create_concatenation(generator):
    x, axis = generator.create_image(), generator.draw_integer(0, 3)
    other = x if x.dtype == "int8" else generator.create_tensor(x.shape)  # only uint8 may differ
    y = replace(x, shape=tuple(n * (1 + (i == axis)) for i, n in enumerate(x.shape)))
    return "CONCATENATION", [x, other], y, {"axis": axis}


def create_strided_slice(generator):
    x = generator.create_image()
    y = replace(x, shape=np.empty(x.shape)[:1, 1:6:2, 5:1:-1, :1].shape)
    inputs = [
        x,
        create_int32_constant(0, 1, 5, 0),
        create_int32_constant(1, 6, 1, 1),
        create_int32_constant(1, 2, -1, 1),
    ]
    return "STRIDED_SLICE", inputs, y, {}


def create_transpose(generator):
    x, order = generator.create_image(), generator.rng.permutation(4)
    return (
        "TRANSPOSE",
        [x, create_int32_constant(*order)],
        replace(x, shape=np.take(x.shape, order)),
        {},
    )


def create_reshape(generator):
    x = generator.create_image()
    y = replace(x, shape=(x.shape[1], np.prod(x.shape) // x.shape[1]))
    return "RESHAPE", [x, create_int32_constant(*y.shape)], y, {}


def create_arg_max(generator):
    x, axis = generator.create_image(), generator.draw_integer(0, 3)
    y = create_spec(x.shape[:axis] + x.shape[axis + 1 :], "int32")
    return "ARG_MAX", [x, create_int32_constant(axis)], y, {"outputType": 2}


CASES = {
    **{
        f.__name__.removeprefix("create_"): f
        for f in (
            create_conv,
            create_depthwise,
            create_transpose_conv,
            create_fully_connected,
            create_batch_matmul,
        )
    },
    **{
        f.__name__.removeprefix("create_"): f
        for f in (
            create_prelu,
            create_softmax,
            create_requantize,
            create_quantize,
            create_dequantize,
            create_arg_max,
        )
    },
    **{f.__name__.removeprefix("create_"): f for f in (create_square_root, create_divide)},
    **{
        f.__name__.removeprefix("create_"): f
        for f in (
            create_pad,
            create_concatenation,
            create_strided_slice,
            create_transpose,
            create_reshape,
        )
    },
    **{name: partial(create_binary, name) for name in ("ADD", "SUB", "MUL")},
    **{name: partial(create_min_max, name) for name in ("MAXIMUM", "MINIMUM")},
    **{name: partial(create_pool, name) for name in ("AVERAGE_POOL_2D", "MAX_POOL_2D")},
    **{name: partial(create_reduce, name) for name in ("MEAN", "SUM", "REDUCE_MAX")},
    **{
        name: partial(create_resize, name)
        for name in ("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR")
    },
    **{n: partial(create_unary, n) for n in ("LOGISTIC", "TANH", "HARD_SWISH", "RELU", "RELU6")},
    **{n: partial(create_unary, n) for n in ("ELU", "ABS", "EXP", "LOG", "GELU")},
    "LEAKY_RELU": partial(create_unary, "LEAKY_RELU", alpha=0.2),
}
INT8_ONLY = {"batch_matmul", "ELU", "ABS", "EXP", "LOG", "square_root"}
"""No runtime has these for uint8."""
NOT_IN_MICRO = {"EXP", "LOG", "GELU", "square_root"}


def assert_matches_oracle(name, dtype, seed):
    generator = SpecGenerator(dtype, seed)
    operator, tensors, output, fields = CASES[name](generator)
    tensors = [
        spec if spec.is_constant else replace(spec, value=generator.create_input(spec))
        for spec in tensors
    ]
    net = make_single_op_model(operator, tensors, output, **fields)
    content, inputs = net.content, net.feed
    load_oracle = (
        load_tflite_micro if dtype == "int8" and name not in NOT_IN_MICRO else load_litert_reference
    )
    (result,) = run_on_npu(content, inputs, sram_kib=[512, 2][seed % 2])
    expected = load_oracle(content)(inputs.values())
    np.testing.assert_array_equal(result, expected, f"seed {seed}", strict=True)


CASE_PARAMS = [
    (n, t) for n in CASES for t in ("int8", "uint8") if t == "int8" or n not in INT8_ONLY
]


@pytest.mark.parametrize(("name", "dtype"), CASE_PARAMS)
def test_operator(name, dtype):
    for seed in range(4):
        assert_matches_oracle(name, dtype, seed)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "dtype"), CASE_PARAMS)
def test_operator_on_many_cases(name, dtype):
    for seed in range(4, 24):
        assert_matches_oracle(name, dtype, seed)
