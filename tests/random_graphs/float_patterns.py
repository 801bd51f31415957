"""Float patterns that optimizers match, with near misses. Each maps a float value to another."""

import math

import numpy as np


def get_last_size(x):
    return x.shape[-1] if x.rank else 1


def add_axes(g, x, rank):
    return g("Unsqueeze", x, axes=list(range(rank - x.rank))) if x.rank < rank else x


def add_vector(g, x):
    """Add a parameter that usually spans the last axis of `x`."""
    size = get_last_size(x)
    column = (x.shape[-2], 1) if x.rank > 1 else (1, 1)
    shape = g.draw_variant((size,), (), (1,), (1, size), column, (3,) if size == 1 else x.shape)
    return g.add_parameter(g.create_array(shape, x.dtype))


def add_clip(g, x):
    bounds = g.choose((0, 6), (-1, 1), (0, None), (None, 0.5), g.draw_variant((0, 6), (2, 1)))
    return g("Clip", x, *(b if b is None else g.add_parameter(x.dtype.type(b)) for b in bounds))


def add_activation(g, x):
    if x.dtype == np.float64:
        return g(g.choose("Relu", "Tanh", "Sigmoid", "Abs"), x)
    op_type = g.choose("Relu", "Relu", "Clip", "Sigmoid", "Tanh", "LeakyRelu", "HardSigmoid", "Elu")
    return add_clip(g, x) if op_type == "Clip" else g(op_type, x)


def add_normalization(g, x):
    x = add_axes(g, x, 1)
    if 0 in x.shape[-2:]:  # the mean of no elements is undefined
        return g("Neg", x)
    axes = g.draw_variant(
        [g.choose(-1, x.rank - 1)], [-min(2, x.rank)], list(range(-min(2, x.rank), 0))
    )
    keepdims = g.draw_variant(1, 1, 0) if x.rank == 2 and x.shape[0] == x.shape[1] else 1
    is_centered = g.draw_bool(0.6)
    numerator = g("Sub", x, g("ReduceMean", x, axes=axes, keepdims=keepdims)) if is_centered else x
    square = g("Pow", numerator, g.add_scalar(2, x))
    if g.draw_variant(False, True):
        square = g("Mul", numerator, numerator)
    variance = g("ReduceMean", square, axes=g.draw_variant(axes, [-1]))
    deviation = g("Sqrt", g("Add", variance, g.add_scalar(0.05, x)))
    if is_centered or g.draw_bool(0.4):
        y = g("Div", numerator, deviation)
    else:
        inverse = g("Div", g.add_scalar(1, x), deviation) if g.draw_bool(0.7) else None
        y = g("Mul", numerator, inverse or g("Reciprocal", deviation))
    y = g("Mul", y, add_vector(g, y))
    return g("Add", y, add_vector(g, y)) if g.draw_variant(is_centered, True, False) else y


def add_skip_normalization(g, x):
    x = add_axes(g, x, 3)
    if g.opset < 17 or 0 in x.shape[-2:]:
        return g("Abs", x)
    shape = g.draw_variant(x.shape, x.shape[1:], (1, *x.shape[1:]), (*x.shape[:-2], 1, x.shape[-1]))
    x = g("Add", x, add_vector(g, x)) if g.draw_bool(0.4) else x
    y = g("Add", x, g.add_input(g.create_array(shape, x.dtype)))
    axis = g.draw_variant(-1, -2)
    parameters = [g.add_parameter(g.create_array(y.shape[axis:], x.dtype)) for _ in range(2)]
    return g("LayerNormalization", y, *parameters[: g.choose(1, 2, 2)], axis=axis, epsilon=0.05)


def add_gelu(g, x):
    x = g("Add", x, add_vector(g, x)) if g.draw_bool(0.5) else x
    if g.opset >= 20 and g.draw_bool(0.3):
        return g("Gelu", x, approximate=g.choose("none", "tanh"))
    other = g("Neg", x) if g.draw_variant(False, True) else x
    if g.draw_bool(0.5) and x.dtype != np.float64:
        gate = g("Erf", g("Div", x, g.add_scalar(math.sqrt(2), x)))
    else:
        cube = g("Mul", g("Pow", x, g.add_scalar(3, x)), g.add_scalar(0.044715, x))
        inner = g("Add", g.draw_variant(x, other), cube)
        gate = g("Tanh", g("Mul", inner, g.add_scalar(math.sqrt(2 / math.pi), x)))
    factors = [g("Add", gate, g.add_scalar(1, x)), other, g.add_scalar(0.5, x)]
    last = factors.pop(g.choose(0, 1, 2))
    return g("Mul", g("Mul", *factors), last)


def add_silu(g, x):
    scaled = g("Mul", x, g.add_scalar(1.702, x)) if g.draw_bool(0.5) else x
    return g("Mul", g.draw_variant(x, scaled), g("Sigmoid", scaled))


def add_scaling(g, x):
    scale = g.add_scalar(g.choose(0.5, 3, -2, 1), x)
    if g.draw_variant(False, True):
        return g("Div", scale, g("Add", g("Abs", x), x.dtype.type(1)))
    return g(g.choose("Mul", "Div"), x, scale)


def add_transpose(g, x):
    return g("Transpose", x, perm=g.rng.permutation(x.rank).tolist()) if x.rank else x


def add_between_transposes(g, x):
    """Put a pattern between a Transpose and its inverse, which optimizers try to cancel."""
    x = add_axes(g, x, g.choose(2, 3, 4))
    permutation = g.rng.permutation(x.rank)
    if x.rank == 4 and g.draw_bool(0.6):
        permutation = np.array(g.choose((0, 3, 1, 2), (0, 2, 3, 1)))
    y = g.choose(
        *(add_elementwise, add_indexing, add_indexing, add_normalization, add_pad, add_pooling),
        *(add_reduction, add_reshape, add_resize, add_convolution, add_casts, add_gelu),
    )(g, g("Transpose", x, perm=permutation.tolist()))
    if y.rank != x.rank:
        return add_transpose(g, y)
    return g("Transpose", y, perm=np.argsort(permutation).tolist())


def add_product(g, x):
    x = add_axes(g, x, g.draw_variant(2, 1))
    x = add_transpose(g, x) if g.draw_bool(0.3) else x
    x = add_scaling(g, x) if g.draw_bool(0.3) else x
    shape = x.shape[-1], g.choose(1, 3, 4, 8, g.draw_variant(4, 0))
    is_transposed = g.draw_bool(0.3)
    array = (
        g.create_array(shape[::-1] if is_transposed else g.draw_variant(shape, shape[:1]), x.dtype)
        / 2
    )
    weights = g.add_input(array) if g.draw_bool(0.3) else g.add_parameter(array)
    weights = g("Transpose", weights) if is_transposed else weights
    if x.rank == weights.rank == 2 and g.draw_bool(0.4):
        bias = g.add_parameter(g.create_array(shape[1:], x.dtype)) if g.draw_bool(0.7) else None
        y = g(
            "Gemm",
            x,
            weights,
            bias,
            alpha=g.draw_variant(1.0, 0.5),
            beta=g.draw_variant(1.0, 0.0, 2.0),
        )
    else:
        y = g("MatMul", x, weights)
    y = add_scaling(g, y) if g.draw_bool(0.3) else y
    y = g("Add", y, add_vector(g, y)) if g.draw_bool(0.6) else y
    return add_activation(g, y) if g.draw_bool(0.4) else y


def convert_to_image(g, x):
    """Return float32 of rank 4 whose only empty axis, if any, is the batch."""
    if x.rank > 4 or 0 in x.shape[x.rank == 4 :]:
        return g.add_input(g.create_array((g.choose(1, 2), g.choose(3, 8, 16), 4, 5)))
    return add_axes(g, x if x.dtype == np.float32 else g.add_cast(x, np.float32), 4)


def add_pad(g, x):
    if 0 in x.shape or not x.rank:
        return g("Neg", x)
    pads = g.rng.integers(0, 2, (2, x.rank)) * (np.arange(x.rank) >= g.draw_variant(2, 0))
    fill = g.draw_variant(None, x.dtype.type(0), x.dtype.type(1))
    if g.opset >= 18 and g.draw_variant(False, True):
        return g("Pad", x, pads[:, -1], fill, [-1])
    return g("Pad", x, pads.ravel(), fill, mode=g.draw_variant("constant", "edge"))


def choose_window(g, x):
    kernel = [min(size, g.choose(1, 2, 3, 3)) for size in x.shape[2:]]
    window = {"kernel_shape": kernel, "strides": [g.choose(1, 1, 2)] * len(kernel)}
    if g.draw_variant(False, True):
        return window | {"auto_pad": g.choose("SAME_UPPER", "VALID"), "strides": [1] * len(kernel)}
    return window | {"pads": [size // 2 * g.choose(0, 1, 1) for size in kernel * 2]}


def add_convolution(g, x):
    x = convert_to_image(g, x)
    x = add_pad(g, x) if g.draw_bool(0.25) else x
    channels, window = x.shape[1], choose_window(g, x)
    group = g.choose(1, 1, channels)
    outputs = channels if group > 1 else g.choose(1, 3, 8, 16, channels)
    weights = g.add_parameter(
        g.create_array((outputs, channels // group, *window["kernel_shape"])) / 4
    )
    bias = g.add_parameter(g.create_array(outputs)) if g.draw_bool(0.6) else None
    y = g("Conv", x, weights, bias, group=group, **window)
    for _ in range(g.choose(0, 1, 2)):
        kind = g.choose("Add", "Mul", "BatchNormalization", "residual")
        if kind == "BatchNormalization":
            arrays = [*g.create_array((3, y.shape[1])), 1 + g.create_array(y.shape[1]) ** 2]
            y = g(kind, y, *map(g.add_parameter, arrays))
        elif kind == "residual":
            shape = g.draw_variant(y.shape, (1, *y.shape[1:]), (*y.shape[:2], 1, 1))
            other = x if x.shape == y.shape else g.add_input(g.create_array(shape))
            if g.draw_bool(0.5):
                other = g("Conv", other, g.create_array((other.shape[1], other.shape[1], 1, 1)) / 4)
            y = g(g.choose("Add", "Add", "Mul"), y, other)
        else:
            shape = g.draw_variant(
                (y.shape[1], 1, 1), (), (1, y.shape[1], 1, 1), y.shape[-1:], (1, 1, 1)
            )
            y = g(kind, y, g.add_parameter(g.create_array(shape)))
    return add_activation(g, y) if g.draw_bool(0.6) else y


def add_pooling(g, x):
    x = convert_to_image(g, x)
    x = add_pad(g, x) if g.draw_bool(0.25) else x
    op_type = g.choose("MaxPool", "MaxPool", "AveragePool", "GlobalAveragePool", "GlobalMaxPool")
    if op_type.startswith("Global"):
        return g(op_type, x)
    extra = {"count_include_pad": g.choose(0, 1)} if op_type == "AveragePool" else {}
    window = choose_window(g, x)
    if "pads" in window and g.opset >= 19 and g.draw_bool(0.15):
        pairs = zip(x.shape[2:], window["kernel_shape"], strict=True)
        extra["dilations"] = [1 + (size > 2 * kernel) for size, kernel in pairs]
    if "pads" in window and min(window["kernel_shape"]) > 2 and g.draw_bool(0.4):
        extra["ceil_mode"] = 1
    return g(op_type, x, **window, **extra)


def add_resize(g, x):
    x = convert_to_image(g, x)
    if 0 in x.shape:
        return x
    factors = g.draw_variant([1, 1, 2, 2], [1, 1, 1, 3], [1, 1, 1.5, 1.5])
    return g(
        "Resize",
        x,
        np.float32([]) if g.opset < 13 else None,
        np.float32(factors),
        mode=g.draw_variant(g.choose("nearest", "linear"), "cubic"),
        coordinate_transformation_mode=g.choose("asymmetric", "half_pixel"),
        nearest_mode=g.choose("floor", "round_prefer_floor"),
    )


def add_reshape(g, x):
    """Merge or split the last axes, with a shape that is constant or computed from `x`."""
    x = add_axes(g, x, 2)
    if 0 in x.shape[-2:]:
        return g("Flatten", x, axis=g.choose(0, 1))
    if g.draw_bool(0.5):
        shape = (*x.shape[:-2], x.shape[-2] * x.shape[-1])
    else:
        shape = (*x.shape[:-1], *g.choose((1, x.shape[-1]), (x.shape[-1], 1)))
    options = {"allowzero": 1} if g.opset >= 14 and g.draw_variant(False, True) else {}
    if g.draw_bool(0.4):
        return g("Reshape", x, np.int64(shape), shape=shape, **options)
    sizes = []
    for axis, size in enumerate(shape):
        source_axes = [i for i, each in enumerate(x.shape) if each == size]
        if source_axes and g.draw_bool(0.8):
            source_axis = axis if axis in source_axes else source_axes[0]
            gathered = g("Gather", g("Shape", x), np.int64(source_axis))
            gathered = g("Mul", gathered, np.int64(1)) if g.draw_bool(0.2) else gathered
            sizes.append(g("Unsqueeze", gathered, axes=[0]))
        else:
            sizes.append([size])
    return g("Reshape", x, g("Concat", *sizes, axis=0), shape=shape, **options)


def add_indexing(g, x):
    x = add_axes(g, x, 1)
    axis = g.random.randrange(-x.rank, x.rank)
    size, kind = x.shape[axis], g.choose("Slice", "Gather", "Split", "Concat", "Expand", "Squeeze")
    if kind == "Gather" and size:
        return g(kind, x, g.rng.integers(-size, size, g.choose((), (2,), (0,))), axis=axis)
    if kind == "Split" and size and size % 4 == 0:
        parts = [
            g(kind, x, axis=axis, output_count=n, **({"num_outputs": n} if g.opset >= 18 else {}))
            for n in (2, g.choose(2, 4))
        ]
        return g("Concat", parts[0][1], parts[1][0], axis=axis)
    if kind == "Concat" and g.draw_bool(0.3):
        return g("Tile", x, g.rng.integers(1, 3, x.rank))
    if kind == "Concat":
        return g(kind, x, g("Neg", x), axis=axis)
    if kind == "Expand":
        sizes = [g.choose(1, 2, 0) if each == 1 else g.choose(1, each) for each in x.shape]
        return g(kind, x, np.int64(sizes), shape=np.broadcast_shapes(x.shape, tuple(sizes)))
    if kind == "Squeeze" and size == 1:
        return g(kind, x, axes=[axis])
    start, end, step = g.choose((0, 2**63 - 1, 1), (0, 2**63 - 1, 2), (1, 3, 1), (-1, -(2**62), -1))
    shape = list(x.shape)
    axis = g.choose(axis, 0)
    shape[axis] = len(range(shape[axis])[start:end:step])
    return g("Slice", x, [start], [end], [axis] if axis else None, [step], shape=shape)


def add_casts(g, x):
    y = x
    for _ in range(g.choose(1, 2, 3)):
        dtype = g.choose(np.float16, np.float32, np.float64, np.int32, np.int64, np.bool_)
        y = g.add_cast(y, dtype)
    return g.add_cast(y, g.choose(x.dtype, x.dtype, np.float32, np.float16, np.float64))


def add_reduction(g, x):
    x = add_axes(g, x, 1)
    axis = g.random.randrange(-x.rank, x.rank)
    op_type = g.choose("ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin", "Softmax", "ArgMax")
    if 0 in x.shape:
        op_type = "ReduceSum"
    if g.opset >= 18 and op_type.startswith("Reduce") and g.draw_bool(0.15):
        return g(op_type, x, noop_with_empty_axes=g.choose(0, 1), keepdims=g.choose(0, 1))
    if op_type == "Softmax":
        return g(op_type, x, axis=axis)
    if op_type == "ArgMax":
        return g.add_cast(g(op_type, x, axis=axis, keepdims=g.choose(0, 1)), x.dtype)
    return g(op_type, x, axes=[axis], keepdims=g.choose(0, 1))


def add_elementwise(g, x):
    kind = g.choose("Where", "reciprocal", "binary")
    if kind == "Where":
        return g(kind, g("Not", g("Less", x, add_vector(g, x))), x, add_vector(g, x))
    if kind == "reciprocal":
        root = g("Sqrt", g("Add", g("Abs", x), g.add_scalar(1, x)))
        inverse = g("Div", g.add_scalar(1, x), root)
        return g("Mul", inverse, g.draw_variant(x, inverse, add_vector(g, x)))
    return g(g.choose("Add", "Sub", "Mul"), x, g.add_scalar(g.choose(0, 1, 2), x))


FLOAT_PATTERNS = (
    *(add_activation, add_casts, add_clip, add_convolution, add_convolution, add_elementwise),
    *(add_between_transposes,) * 3,
    *(add_gelu, add_indexing, add_normalization, add_pad, add_pooling, add_product, add_product),
    *(add_reduction, add_reshape, add_resize, add_silu, add_skip_normalization, add_transpose),
)
