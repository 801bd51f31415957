"""Quantized patterns that optimizers match, with near misses. Each maps a float value to another."""

from dataclasses import dataclass, field

import ml_dtypes
import numpy as np

from tests.random_graphs import float_patterns as floats
from tests.random_graphs.builder import get_tensor_type


@dataclass
class Quantization:
    dtype: np.dtype
    scales: np.ndarray
    zero_points: np.ndarray | None
    attributes: dict = field(default_factory=dict)

    def add_inputs(self, g):
        arrays = self.scales, self.zero_points
        return [None if array is None else g.add_parameter(array) for array in arrays]


def create_integers(g, dtype, shape):
    limits = ml_dtypes.iinfo(dtype)
    return np.asarray(g.rng.integers(limits.min, limits.max + 1, shape)).astype(dtype)


def choose_quantization(g, shape, axis=None):
    rare_types = (np.int16, np.uint16, ml_dtypes.int4, ml_dtypes.uint4) if g.opset >= 21 else ()
    dtype = np.dtype(g.draw_variant(g.choose(np.uint8, np.int8), np.uint8, *rare_types))
    if shape and g.draw_variant(False, False, True):
        axis = g.random.randrange(-len(shape), len(shape))
    is_per_axis = axis is not None and g.opset >= 13 and 0 not in shape
    size = (shape[axis],) if is_per_axis else ()
    limits = ml_dtypes.iinfo(dtype)
    scales = g.rng.uniform(3, 9, size) / (limits.max - limits.min) * g.draw_variant(1, 1, -1, 30)
    middle = (limits.min + limits.max + 1) // 2
    zero_points = np.full(size, g.choose(middle, middle, middle + 3, limits.min)).astype(dtype)
    zero_points = g.draw_variant(zero_points, None, create_integers(g, dtype, size))
    attributes = {"axis": axis} if is_per_axis else {}
    return Quantization(dtype, np.asarray(scales, np.float32), zero_points, attributes)


def add_quantize(g, x, quantization, error_in_steps=0.0):
    """`error_in_steps` is how far a correct fused kernel may move the value before rounding it."""
    attributes = dict(quantization.attributes)
    if quantization.zero_points is None and g.opset >= 21:
        attributes["output_dtype"] = get_tensor_type(quantization.dtype)
    x = g.add_noise(x, float(np.abs(quantization.scales).max()) * (error_in_steps + 1e-4))
    return g("QuantizeLinear", x, *quantization.add_inputs(g), **attributes)


def add_dequantize(g, integers, quantization):
    return g("DequantizeLinear", integers, *quantization.add_inputs(g), **quantization.attributes)


def add_rounding(g, x, quantization=None, error_in_steps=0.0):
    x = x if x.dtype == np.float32 else g.add_cast(x, np.float32)
    quantization = quantization or choose_quantization(g, x.shape)
    return add_dequantize(g, add_quantize(g, x, quantization, error_in_steps), quantization)


def add_quantized_input(g, x):
    dtype = np.dtype(g.choose(np.uint8, np.int8, np.int32))
    array = create_integers(g, np.int16 if dtype == np.int32 else dtype, x.shape).astype(dtype)
    scale = np.float32(g.draw_variant(1, -1) * (1e-4 if dtype == np.int32 else 0.02))
    zero_point = None if dtype == np.int32 or g.draw_bool(0.4) else np.array(3, dtype)
    y = add_dequantize(g, g.add_input(array), Quantization(dtype, scale, zero_point))
    return g.choose(floats.add_reshape, floats.add_transpose, floats.add_indexing)(g, y)


def add_weights(g, shape, axis):
    quantization = choose_quantization(g, shape, axis if g.draw_bool(0.5) else None)
    quantization.scales = quantization.scales / np.float32(8)
    if g.draw_bool(0.15):
        weights = g.add_constant(g.create_array(shape) / 4)
        return g.draw_variant(add_rounding(g, weights, quantization), weights), quantization.scales
    integers = g.add_parameter(create_integers(g, quantization.dtype, shape))
    return add_dequantize(g, integers, quantization), quantization.scales


def add_bias(g, size, scales):
    if g.draw_bool(0.25):
        return g.add_parameter(g.create_array(size))
    scales = scales if scales.shape in ((), (size,)) else scales.flat[0]
    scales = np.asarray(scales * g.draw_variant(1, 1.005, 4), np.float32)
    attributes = {"axis": 0} if scales.ndim else {}
    array = g.rng.integers(-4000, 4000, size, np.int32)
    array[0] = g.draw_variant(array[0], array[0], 2**31 - 1, -(2**31))
    integers = g.add_parameter(array)
    return add_dequantize(g, integers, Quantization(integers.dtype, scales, None, attributes))


def add_quantized_layer(g, x):
    op_type = g.choose("Conv", "Gemm", "MatMul")
    x = floats.convert_to_image(g, x) if op_type == "Conv" else floats.add_axes(g, x, 1)
    x = g("Flatten", x, axis=x.rank - 1) if op_type == "Gemm" else x
    quantization = choose_quantization(g, x.shape)
    x, size = add_rounding(g, x, quantization), g.choose(1, 3, 4, 16, x.shape[-1] or 2)
    if op_type == "Conv":
        attributes = floats.choose_window(g, x) | {"group": g.choose(1, 1, x.shape[1])}
        size = x.shape[1] if attributes["group"] > 1 else size
        shape = size, x.shape[1] // attributes["group"], *attributes["kernel_shape"]
        weights, scales = add_weights(g, shape, 0)
    elif g.draw_bool(0.4):
        weights, scales = add_weights(g, (size, x.shape[-1]), 0)
        attributes = {"transB": 1} if op_type == "Gemm" and g.draw_bool(0.7) else {}
        weights = weights if attributes else g("Transpose", weights)
    else:
        (weights, scales), attributes = add_weights(g, (x.shape[-1], size), 1), {}
    bias = add_bias(g, size, scales * quantization.scales.flat[0]) if g.draw_bool(0.7) else None
    if op_type == "MatMul":
        y = g(op_type, x, weights)
        y = g("Add", y, bias) if bias else y
    else:
        if op_type == "Gemm":
            attributes |= {"alpha": g.draw_variant(1.0, 0.5), "beta": g.draw_variant(1.0, 2.0)}
        y = g(op_type, x, weights, bias, **attributes)
    y = g.choose(lambda g, y: y, lambda g, y: g("Relu", y), floats.add_clip, floats.add_transpose)(
        g, y
    )
    return add_rounding(g, y, error_in_steps=1 / 16) if g.draw_bool(0.8) else y


def add_quantized_operator(g, x):
    quantization = choose_quantization(g, x.shape)
    x = add_rounding(g, x, quantization)
    kind = g.choose("Add", "Mul", "Sub", "Concat", "Where", "Abs", *["pattern"] * 7)
    if kind == "pattern":
        y = g.choose(
            *(floats.add_activation, floats.add_indexing, floats.add_pooling, floats.add_pad),
            *(floats.add_reduction, floats.add_reshape, floats.add_resize, floats.add_transpose),
        )(g, x)
    elif kind == "Abs" or not x.rank:
        y = g("Abs", x)
    elif kind == "Concat":
        y = g(kind, x, add_rounding(g, g.add_input(g.create_array(x.shape))), axis=-1)
    else:
        other = add_rounding(g, floats.add_vector(g, x))
        condition = [g.add_input(g.create_array(x.shape) > 0)] if kind == "Where" else []
        y = g(kind, *condition, x, other)
    if g.draw_bool(0.2):
        return y
    if y.dtype == np.float32 and g.draw_bool(0.15):  # the usual scale of probabilities
        return add_rounding(g, y, Quantization(np.uint8, np.float32(1 / 256), np.uint8(0)))
    is_reusable = not quantization.attributes and g.draw_bool(0.5)
    return add_rounding(g, y, quantization if is_reusable else None)


def add_dynamic_product(g, x):
    x = floats.add_axes(g, g.add_cast(x, np.float32), 1)
    if 0 in x.shape:  # the range of no elements is undefined
        return x
    integers, scale, zero_point = g("DynamicQuantizeLinear", g("Sin", x), output_count=3)
    size = g.choose(1, 3, 8)
    weights = create_integers(g, g.choose(np.int8, np.uint8), (x.shape[-1], size))
    zero_point = g.draw_variant(zero_point, None, np.uint8(7))
    sums = g("MatMulInteger", integers, g.add_parameter(weights), zero_point)
    shape = g.draw_variant(g.choose((), (size,)), (1, size), (*sums.shape[:-1], 1))
    scales = g.add_parameter(np.asarray(g.rng.uniform(0.001, 0.01, shape), np.float32))
    y = g(
        "Mul",
        g.add_cast(sums, np.float32),
        g("Mul", g.draw_variant(scale, np.float32(0.01)), scales),
    )
    return g("Add", y, floats.add_vector(g, y)) if g.draw_bool(0.6) else y


def add_blockwise_product(g, x):
    if g.opset < 21:
        return add_quantized_layer(g, x)
    x = g.add_input(g.create_array((*x.shape[:-1][:2], 32)))
    x = add_rounding(g, x) if g.draw_bool(0.3) else x
    dtype = np.dtype(g.choose(ml_dtypes.int4, ml_dtypes.uint4, np.int8, np.uint8))
    shape = (32, g.choose(1, 4, 32))
    axis = g.draw_variant(0, 1)
    block_size = g.draw_variant(16, 8, 32)
    counts = [-(-size // block_size) if i == axis else size for i, size in enumerate(shape)]
    if g.draw_bool(0.3):  # a scale per row or column
        axis, block_size = g.choose(0, 1, 1), 0
        counts = [shape[axis]]
    scales = (g.rng.uniform(0.002, 0.02, counts) * g.draw_variant(1, -1)).astype(np.float32)
    zero_points = create_integers(g, dtype, counts) if g.draw_bool(0.5) else None
    quantization = Quantization(
        dtype, scales, zero_points, {"axis": axis, "block_size": block_size}
    )
    weights = add_dequantize(g, g.add_constant(create_integers(g, dtype, shape)), quantization)
    if x.rank == 2 and g.draw_bool(0.4):
        bias = g.add_parameter(g.create_array(g.draw_variant(shape[1:], (), (x.shape[0], 1))))
        transposes = g.choose(0, 1) if shape[1] == 32 else 0
        return g("Gemm", x, weights, bias, transB=transposes, alpha=g.draw_variant(1.0, 0.5))
    y = g("MatMul", x, g("Transpose", weights) if shape[1] == 32 and g.draw_bool(0.3) else weights)
    return g("Add", y, floats.add_vector(g, y)) if g.draw_bool(0.6) else y


QUANTIZED_PATTERNS = (
    *(add_blockwise_product, add_dynamic_product, add_quantized_input, add_rounding),
    *(add_quantized_layer, add_quantized_operator) * 4,
)
