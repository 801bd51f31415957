"""The validation errors that the specification requires."""

import inspect
import math
import re

import numpy as np
import pytest

import hal
from hal import webnn
from hal.webnn.operators.specs import OPERATORS


class Input:
    """A placeholder for a graph input in `INVALID_CALLS`."""

    def __init__(self, *shape, type="float32"):
        self.shape, self.type = shape, type


def make_int32_input(*shape):
    return Input(*shape, type="int32")


X, IMAGE, FILTER = Input(2, 3), Input(1, 4, 5, 5), Input(4, 4, 3, 3)
GRU = Input(2, 1, 3), Input(1, 6, 3), Input(1, 6, 2)
LSTM = Input(2, 1, 3), Input(1, 8, 3), Input(1, 8, 2)
TOO_LARGE = "has 2,147,483,648 elements, and the limit is 2,147,483,647"

INVALID_CALLS = [
    ("add", [X, Input(2)], {}, "cannot be broadcast"),
    ("add", [X, make_int32_input(2, 3)], {}, "b must be float32, like a, not int32"),
    ("add", [X, np.ones(3)], {}, "b must be an MLOperand, not ndarray"),
    ("add", [X], {}, "missing a required argument: 'b'"),
    ("add", [X, None], {}, "b must be an MLOperand"),
    ("abs", [Input(2, type="uint8")], {}, "not uint8"),
    ("exp", [make_int32_input(2)], {}, "float32 or float16"),
    ("is_nan", [make_int32_input(2)], {}, "float32 or float16"),
    ("logical_and", [X, X], {}, "a must be uint8"),
    ("where", [X, X, X], {}, "condition must be uint8"),
    ("where", [Input(4, type="uint8"), X, X], {}, "cannot be broadcast"),
    ("cast", [X, "float64"], {}, "unknown data_type 'float64'"),
    ("clamp", [X], {"min_value": 2, "max_value": 1}, "greater than max_value"),
    ("clamp", [X], {"min_value": "0"}, "must be a number"),
    ("clamp", [X], {"minValue": 0}, "did you mean 'min_value'"),
    ("elu", [X], {"alpha": math.nan}, "alpha must be a finite number"),
    ("elu", [X, 0.5], {}, "Options are keyword arguments"),
    ("prelu", [X, Input(2)], {}, "cannot be broadcast"),
    ("softmax", [X, 2], {}, "axis must be an integer from 0 to 1"),
    ("softmax", [X, -1], {}, "not -1"),
    ("softmax", [X, 1.0], {}, "not 1.0"),
    ("arg_max", [Input(), 0], {}, "rank 1 to 8"),
    ("arg_min", [X, 0], {"output_data_type": "uint8"}, "output_data_type"),
    ("cumulative_sum", [X, 2], {}, "axis"),
    ("cumulative_sum", [Input(2, type="int8"), 0], {}, "not int8"),
    ("cumulative_sum", [Input(2, type="uint8"), 0], {}, "not uint8"),
    ("reduce_sum", [X], {"axes": [1, 1]}, "an axis twice"),
    ("reduce_sum", [X], {"axes": 1}, "axes must be a list"),
    ("reduce_max", [Input()], {"axes": [0]}, "a scalar has no axes"),
    ("reduce_mean", [make_int32_input(2)], {}, "not int32"),
    ("reduce_product", [Input(2, type="int8")], {}, "not int8"),
    ("concat", [[], 0], {}, "the number of inputs must be an integer from 1 to 8192"),
    ("concat", [X, 0], {}, "inputs must be a list"),
    ("concat", [[X, Input(2, 4)], 0], {}, "inputs[1]"),
    ("concat", [[X, Input(2)], 1], {}, "inputs[1]"),
    ("concat", [[X, make_int32_input(2, 3)], 0], {}, "inputs[1]"),
    ("concat", [[Input(2**30), Input(2**30)], 0], {}, "each size must be"),
    ("expand", [X, [3]], {}, "cannot be broadcast"),
    ("expand", [X, [2, 1]], {}, "cannot be broadcast"),
    ("expand", [X, [2**30, 2, 3]], {}, "has 6,442,450,944 elements"),
    ("add", [Input(2**16, 1), Input(2**15)], {}, TOO_LARGE),
    ("concat", [[Input(2**29, 2), Input(2**29, 2)], 0], {}, TOO_LARGE),
    ("gather", [Input(1, 2**16), make_int32_input(2**15)], {}, TOO_LARGE),
    ("matmul", [Input(2**16, 1), Input(1, 2**15)], {}, TOO_LARGE),
    ("pad", [Input(1, 2**16), [0, 0], [2**15 - 1, 0]], {}, TOO_LARGE),
    ("resample2d", [Input(1, 1, 1, 1)], {"sizes": [2**16, 2**15]}, TOO_LARGE),
    ("tile", [Input(1, 1, type="uint8"), [2**16, 2**15]], {}, TOO_LARGE),
    ("gru", [Input(1, 2**30, 1), Input(1, 6, 1), Input(1, 6, 2), 1, 2], {}, TOO_LARGE),
    ("gru", [Input(2**30, 1, 1), Input(1, 6, 1), Input(1, 6, 2), 2**30, 2], {}, TOO_LARGE),
    ("lstm", [Input(2**30, 1, 1), Input(1, 8, 1), Input(1, 8, 2), 2**30, 2], {}, TOO_LARGE),
    ("pad", [X, [1], [1, 1]], {}, "beginning_padding must have 2 items"),
    ("pad", [X, [2, 0], [0, 0]], {"mode": "reflection"}, "shorter than"),
    ("pad", [X, [1, 1], [1, 1]], {"mode": "symmetric"}, "unknown mode"),
    ("reshape", [X, [4]], {}, "has 4 elements"),
    ("reshape", [X, [-1]], {}, "not -1"),
    ("reshape", [X, [6] + [1] * 8], {}, "rank 9"),
    ("reverse", [X], {"axes": [2]}, "axes"),
    ("slice", [X, [1, 0], [2, 1]], {}, "exceed the input shape"),
    ("slice", [X, [0, 0], [0, 1]], {}, "sizes"),
    ("slice", [X, [0, 0], [1, 1]], {"strides": [1, 0]}, "strides"),
    ("split", [X, 2], {"axis": 1}, "does not divide"),
    ("split", [X, 0], {}, "splits"),
    ("split", [X, [2, 0]], {}, "splits"),
    ("split", [X, [1, 2]], {}, "does not divide"),
    ("split", [Input(2**30), 2**30], {}, "from 1 to 8192"),
    ("tile", [X, [2]], {}, "2 items"),
    ("tile", [X, [1, 0]], {}, "repetitions"),
    ("transpose", [X], {"permutation": [0, 0]}, "an axis twice"),
    ("transpose", [X], {"permutation": [0]}, "2 items"),
    ("triangular", [Input(3)], {}, "rank 2 to 8"),
    ("gather", [X, X], {}, "indices must be int32 or uint32 or int64"),
    ("gather", [X, make_int32_input(1)], {"axis": 2}, "axis"),
    ("gather_elements", [X, make_int32_input(2, 2)], {}, "indices must have the shape [2, 3]"),
    ("gather_elements", [X, make_int32_input(2)], {"axis": 1}, "indices must have the shape"),
    ("gather_nd", [X, make_int32_input(3)], {}, "coordinates of 3"),
    ("scatter_elements", [X, make_int32_input(1, 3), X], {}, "updates must have the shape [1, 3]"),
    ("scatter_nd", [X, make_int32_input(4, 1), Input(4)], {}, "updates must have the shape [4, 3]"),
    ("matmul", [X, X], {}, "3 columns, but b [2, 3] has 2 rows"),
    ("matmul", [X, Input(3)], {}, "b must have rank 2 to 8"),
    ("matmul", [Input(2, 1, 1), Input(3, 1, 1)], {}, "cannot be broadcast"),
    ("gemm", [X, X], {"b_transpose": True, "c": Input(3)}, "c [3] cannot be broadcast to [2, 2]"),
    ("gemm", [X, Input(3, 2)], {"a_transpose": True}, "2 columns"),
    ("conv2d", [X, FILTER], {}, "input must have rank 4"),
    ("conv2d", [IMAGE, Input(4, 3, 3, 3)], {}, "has 4 channels, but the filter (oihw) expects 3"),
    ("conv2d", [IMAGE, FILTER], {"groups": 0}, "groups"),
    ("conv2d", [IMAGE, Input(3, 2, 3, 3)], {"groups": 2}, "3 channels cannot be divided"),
    ("conv2d", [IMAGE, FILTER], {"padding": [1, 1]}, "padding must have 4 items"),
    ("conv2d", [IMAGE, FILTER], {"strides": [0, 1]}, "strides"),
    ("conv2d", [IMAGE, FILTER], {"dilations": [3, 1]}, "the window spans 7"),
    ("conv2d", [IMAGE, FILTER], {"bias": Input(3)}, "bias must have the shape [4]"),
    ("conv2d", [IMAGE, FILTER], {"filter_layout": "iohw"}, "unknown filter_layout"),
    ("conv_transpose2d", [IMAGE, Input(3, 4, 3, 3)], {}, "expects 3"),
    ("conv_transpose2d", [IMAGE, FILTER], {"output_padding": [1, 0]}, "output_padding makes"),
    ("conv_transpose2d", [IMAGE, FILTER], {"output_sizes": [6, 7]}, "output_sizes makes"),
    ("conv_transpose2d", [IMAGE, FILTER], {"padding": [4, 3, 0, 0]}, "each size must be"),
    ("conv_transpose2d", [IMAGE, FILTER], {"groups": 2, "bias": Input(4)}, "shape [8]"),
    ("average_pool2d", [IMAGE], {"window_dimensions": [6, 1]}, "the window spans 6"),
    ("l2_pool2d", [IMAGE], {"window_dimensions": [0, 1]}, "window_dimensions"),
    ("max_pool2d", [IMAGE], {"output_shape_rounding": "up"}, "unknown output_shape_rounding"),
    (
        "max_pool2d",
        [IMAGE],
        {"window_dimensions": [2, 2], "strides": [2, 2], "output_sizes": [2, 3]},
        "neither [2, 2], rounded down, nor [3, 3]",
    ),
    ("resample2d", [IMAGE], {"scales": [0, 1]}, "must be positive"),
    ("resample2d", [IMAGE], {"scales": [0.1, 1]}, "each size must be"),
    ("resample2d", [IMAGE], {"scales": [1e300, 1]}, "each size must be"),
    ("resample2d", [IMAGE], {"axes": [1, 1]}, "an axis twice"),
    ("batch_normalization", [X, Input(2), Input(3)], {}, "mean must have the shape [3]"),
    ("batch_normalization", [Input(3), Input(3), Input(3)], {}, "axis"),
    ("instance_normalization", [IMAGE], {"layout": "nhwc", "scale": Input(4)}, "shape [5]"),
    ("layer_normalization", [X], {"axes": [1, 0], "bias": X}, "bias must have the shape [3, 2]"),
    ("quantize_linear", [X, Input(3), make_int32_input(3)], {}, "must have the rank of the input"),
    ("quantize_linear", [X, Input(1, 2), make_int32_input(1, 2)], {}, "divide"),
    ("quantize_linear", [X, X, X], {}, "zero_point must be int8 or uint8"),
    (
        "dequantize_linear",
        [make_int32_input(2), Input(2), make_int32_input(1)],
        {},
        "zero_point must have the shape [2]",
    ),
    ("gru", [*GRU, 3, 2], {}, "steps is 3, but the input has 2"),
    ("gru", [*GRU, 2, 3], {}, "weight must have the shape [1, 9, 3]"),
    ("gru", [*GRU, 2, 2], {"direction": "both"}, "shape [2, 6, 3]"),
    ("gru", [*GRU, 2, 2], {"activations": ["relu"]}, "2 items"),
    ("gru", [*GRU, 2, 2], {"initial_hidden_state": Input(1, 2, 2)}, "shape [1, 1, 2]"),
    ("gru_cell", [Input(1, 3), Input(6, 3), Input(6, 2), Input(1, 3), 2], {}, "hidden_state"),
    ("lstm", [*LSTM, 2, 2], {"peephole_weight": Input(1, 8)}, "shape [1, 6]"),
    ("lstm", [*LSTM, 2, 2], {"activations": ["relu", "gelu", "tanh"]}, "unknown activation"),
    ("lstm", [*LSTM, 2, 2**29], {}, "hidden_size"),
    (
        "lstm_cell",
        [Input(1, 3), Input(8, 3), Input(8, 2), Input(1, 2), Input(2, 2), 2],
        {},
        "cell_state",
    ),
]


@pytest.mark.parametrize(("operator", "args", "options", "message"), INVALID_CALLS)
def test_an_invalid_call_reports_its_operator_label_and_cause(
    builder, operator, args, options, message
):
    names = (f"x{number}" for number in range(10))

    def create_operands(value):
        if isinstance(value, Input):
            return builder.input(next(names), value.shape, value.type)
        return [create_operands(item) for item in value] if isinstance(value, list) else value

    args, options = (
        create_operands(args),
        {key: create_operands(value) for key, value in options.items()},
    )
    with pytest.raises(TypeError, match=f"^{operator} 'layer': .*{re.escape(message)}") as caught:
        getattr(builder, operator)(*args, **options, label="layer")
    assert isinstance(caught.value, hal.HalError)


def test_there_are_95_typed_and_documented_operators():
    assert len(OPERATORS) == 95
    for name in OPERATORS:
        method = getattr(webnn.MLGraphBuilder, name)
        signature = inspect.signature(method)
        assert method.__doc__
        assert signature.parameters["label"].kind is inspect.Parameter.KEYWORD_ONLY
        assert method.__annotations__.keys() == {*signature.parameters, "return"} - {"self"}


def test_an_operand_of_another_builder_is_rejected(context, builder):
    foreign = webnn.MLGraphBuilder(context).input("x", [1, 1])
    local = builder.input("x", [1, 1])
    with pytest.raises(webnn.ValidationError, match="gemm: c is from another builder"):
        builder.gemm(local, local, c=foreign)
    with pytest.raises(webnn.ValidationError, match="build: output 'y' is from another builder"):
        builder.build({"y": -foreign})


def test_control_characters_in_a_label_are_escaped(builder):
    with pytest.raises(webnn.ValidationError) as caught:
        builder.relu(None, label="a\x1b[2J\u202eb")
    assert str(caught.value).isprintable()


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["", [1]], "non-empty"),
        (["existing", [1]], "another input"),
        (["x", [0]], "each size"),
        (["x", [2**31]], "each size"),
        (["x", [2**16, 2**15], "uint8"], TOO_LARGE),
        (["x", ["batch"]], "not 'batch'"),
        (["x", 3], "must be a list"),
        (["x", [1], "int4"], "unknown data_type"),
        (["x", [1], np.float64], "unknown data_type 'float64'"),
    ],
)
def test_an_invalid_input_is_rejected(builder, args, message):
    builder.input("existing", [1])
    with pytest.raises(webnn.ValidationError, match=message):
        builder.input(*args)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ([np.ones(2)], "no float64 type: pass data_type"),
        ([np.ones((0, 2), "f")], "each size"),
        ([np.broadcast_to(np.uint8(0), (2**16, 2**15))], TOO_LARGE),
        ([np.float32([0.5]), None, "int32"], "would be truncated"),
        ([[300], None, "uint8"], "do not fit"),
        ([[2**40]], "do not fit"),
        ([[[1], [2, 3]]], "not an array"),
        ([[1.0, 2.0], [3]], r"float32\[3\]"),
        ([b"1234"], "raw bytes need"),
        ([b"1234", [2], "float32"], "requires 8 bytes, not 4"),
        (["float32"], "must be a number"),
        ([None], "None"),
    ],
)
def test_an_invalid_constant_is_rejected(builder, args, message):
    with pytest.raises(webnn.ValidationError, match=f"^constant: .*{message}"):
        builder.constant(*args)


def test_a_failed_build_leaves_the_builder_usable(context, builder):
    x = builder.input("x", [1])
    for outputs in ({}, -x, {"": -x}, {"y": x}, {"y": builder.constant(1.0)}, {"y": 1}):
        with pytest.raises(webnn.ValidationError, match=r"^build: "):
            builder.build(outputs)
    with pytest.raises(webnn.ValidationError):
        builder.tile(builder.tile(x, [2**30]), [4])
    assert context.compute(builder.build({"y": -x}), [2.0])["y"] == -2


def test_a_builder_builds_once(builder):
    x = builder.input("x", [1])
    y = -x
    builder.build({"y": y})
    for call in (
        lambda: builder.build({"y": y}),
        lambda: builder.input("z", [1]),
        lambda: builder.constant(1.0),
        lambda: builder.relu(x),
    ):
        with pytest.raises(webnn.InvalidStateError, match="has built its graph"):
            call()
