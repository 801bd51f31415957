"""The kernel IR is correct on a target that is not WGSL and that checks every memory access."""

import numpy as np
import pytest

from hal.codegen.lowering import get_unsupported_reason
from hal.plugin import StaticShapesReason
from tests.codegen.interpreter import TARGET, assert_matches_reference, create_graph

CASES = {
    "padded pool": "g (float[1, 2, H, W] x) => (float[1, 2, ?, ?] y) { y = AveragePool<kernel_shape = [3, 3], pads = [1, 0, 1, 1], strides = [1, 2]>(x) }",
    "unpadded pool": "g (float[1, 2, H, W] x) => (float[1, 2, ?, ?] y) { y = MaxPool<kernel_shape = [2, 2]>(x) }",
    "same padding": 'g (float[1, 2, H, W] x) => (float[1, 2, ?, ?] y) { y = Conv<group = 2, auto_pad = "SAME_LOWER", strides = [2, 3]>(x, w) }',
    "same average": 'g (float[1, 1, H, W] x) => (float[1, 1, ?, ?] y) { y = AveragePool<kernel_shape = [3, 2], auto_pad = "SAME_UPPER", strides = [3, 2]>(x) }',
    "nearest": "g (float[1, 1, H, W] x) => (float[1, 1, ?, ?] y) { y = Resize(x, , scales) }",
    "cubic": 'g (float[1, 1, H, W] x) => (float[1, 1, ?, ?] y) { y = Resize<mode = "cubic">(x, , scales) }',
    "depthwise": "g (float[1, 2, H, W] x) => (float[1, 2, H, W] y) { a = Conv<group = 2, pads = [1, 1, 1, 1]>(x, w)  y = Relu(a) }",
    "softmax": "g (float[H, W] x) => (float[H, W] y) { a = Softmax(x)  y = Add(a, x) }",
    "mean": "g (float[H, 3, W] x) => (float[1, 3, 1] y) { y = ReduceMean(x, outer_axes) }",
    "argmax": "g (float[H, W] x) => (int64[1, W] y) { y = ArgMax(x) }",
    "pad": "g (float[H, W] x) => (float[?, ?] y) { y = Pad(x, pads) }",
    "concat": "g (float[H, W] x) => (float[W, ?] y) { a = Transpose(x)  b = Neg(a)  y = Concat<axis = 1>(a, b) }",
    "cumulative sum": "g (float[H, W] x) => (float[H, W] y) { y = CumSum<reverse = 1>(x, one) }",
    "triangle": "g (float[H, W] x) => (float[H, W] y) { y = Trilu(x, one) }",
    "sizes as data": "g (float[H, W] x) => (float[2] y) { s = Shape(x)  y = Cast<to = 1>(s) }",
}
CONSTANTS = {
    "w": np.arange(18, dtype=np.float32).reshape(2, 1, 3, 3),
    "outer_axes": [0, 2],
    "pads": [2, -1, 1, 3],
    "one": 1,
    "scales": np.float32([1, 1, 2, 3]),
}


@pytest.mark.parametrize("is_dynamic", [False, True], ids=["static", "dynamic"])
@pytest.mark.parametrize("name", CASES)
def test_kernels_stay_in_bounds_and_match_the_reference(name, is_dynamic):
    for group_size, dimensions in ((1, {"H": 9, "W": 5}), (8, {"H": 3, "W": 12})):
        assert_matches_reference(CASES[name], CONSTANTS, dimensions, is_dynamic, group_size)


def test_an_operator_that_needs_a_static_size_declines_with_the_typed_reason():
    text = "g (float[H, W] x) => (float[H, 1] y, int64[H, 1] i) { y, i = TopK(x, k) }"
    (op,) = create_graph(text, {"k": [1]}).ops
    reason = get_unsupported_reason(op, TARGET)
    assert isinstance(reason, StaticShapesReason)
    assert reason == "the axis of TopK must be static, but depends on W"


def test_a_missing_lowering_is_not_reported_as_needing_static_sizes():
    (op,) = create_graph("g (float[H, 2, 2] x) => (float[H] y) { y = Det(x) }", {}).ops
    reason = get_unsupported_reason(op, TARGET)
    assert not isinstance(reason, StaticShapesReason)
    assert reason == "the interpreter backend has no kernel for Det"
