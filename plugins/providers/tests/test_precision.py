"""Which operators are declined on providers that narrow float64 and integers."""

import numpy as np
import pytest

import hal
from hal.plugin import Device, Graph, Options, TensorDesc
from hal_providers.catalog import get_provider
from hal_providers.limits import MAX_DYNAMIC_SIZE, InputLimits
from hal_providers.precision import find_narrowed_operators
from hal_providers.target import Target
from tests.fakes import parse_model

CONSTANTS = {
    "zero": [0],
    "one": [1],
    "two": [2],
    "minus_one": [-1],
    "axis": 1,
    "first": 0,
    "step": 1,
    "large": [2**20],
    "huge": [2**33],
    "maximum": [2**63 - 1],
    "table": np.zeros((9, 4), np.float32),
}


def find_declined_types(inputs, body, provider="OpenVINO", device_type="gpu", **options):
    proto = parse_model(
        f"g ({inputs}) => (y) {{ {body} }}", domains=', "com.microsoft": 1', **CONSTANTS
    )
    target = Target(provider, get_provider(provider), Device(name="d", type=device_type))
    reasons = find_narrowed_operators(Graph(hal.load(proto).ir), target, Options(**options))
    return [op.type for op in reasons]


@pytest.mark.parametrize("provider", ["Tensorrt", "NvTensorRTRTX", "OpenVINO", "MIGraphX", "Acme"])
@pytest.mark.parametrize("allow_fp16", [False, True])
def test_float64_is_declined(provider, allow_fp16):
    body = "a = Cast<to=11>(x) b = Add(a, a) c = Cast<to=1>(b) y = Relu(c)"
    declined_types = find_declined_types("float[2] x", body, provider, allow_fp16=allow_fp16)
    assert declined_types == ["Cast", "Add", "Cast"]


@pytest.mark.parametrize("provider", ["OpenVINO", "CoreML", "QNN", "MIGraphX", "Acme"])
@pytest.mark.parametrize("dtype", ["int64", "uint64", "uint32"])
def test_wide_integers_are_declined(provider, dtype):
    assert find_declined_types(f"{dtype}[2] x", "y = Add(x, x)", provider) == ["Add"]


@pytest.mark.parametrize(
    ("provider", "dtype"), [("CUDA", "double"), ("CUDA", "int64"), ("Tensorrt", "int64")]
)
def test_type_that_the_provider_has_is_accepted(provider, dtype):
    assert not find_declined_types(f"{dtype}[2] x", "y = Add(x, x)", provider)


@pytest.mark.parametrize(
    ("inputs", "body", "expected"),
    [
        ("int64[2] x", "y = Concat<axis=0>(x, x)", ["Concat"]),
        ("int64[2] x", "y = Cast<to=1>(x)", ["Cast"]),
        ("float[2] x", "y = Cast<to=7>(x)", ["Cast"]),
        ("int32[2] x", "y = Div(x, x)", ["Div"]),
        ("int32[2] x", "y = Equal(x, x)", ["Equal"]),
        ("int32[2] x", "y = ReduceSum(x)", ["ReduceSum"]),
        ("int64[2] x", "i = Mod(x, two) y = Gather(table, i)", ["Mod"]),
        ("int64[1] x", "b = Cast<to=9>(x) i = Where(b, one, two) y = Gather(table, i)", ["Cast"]),
        ("int64[1] x", "y = Slice(table, zero, x)", ["Slice"]),
        ("float[N] x", "s = Shape(x) y = Mul(s, large)", ["Mul"]),
        ("float[N] x", "s = Shape(x) y = Add(s, huge)", ["Add"]),
        (
            "float[N] x",
            "s = Shape(x) p = Mul(s, s) i = Mod(p, two) y = Gather(x, i)",
            ["Mul", "Mod"],
        ),
        ("bool[2] x", "a = Cast<to=12>(x) y = Sub(a, a)", ["Sub"]),
        (
            "bool c, int64[2] x",
            """y = If(c) <then_branch = t () => (int64[2] a) { a = Add(x, x) },
                          else_branch = e () => (int64[2] b) { b = Neg(x) }>""",
            ["If"],
        ),
    ],
)
def test_integers_that_may_be_large_are_declined(inputs, body, expected):
    assert find_declined_types(inputs, body) == expected


@pytest.mark.parametrize(
    ("inputs", "body"),
    [
        ("int64[B, S] x", "i = Reshape(x, minus_one) y = Gather(table, i)"),
        ("float[B, S] x", "y = ArgMax(x)"),
        ("float[B, S] x", "v, y = TopK(x, two)"),
        ("float[B, S] x", "y = Slice(x, one, maximum)"),
        ("int32[2] x", "a = Add(x, x) y = Mul(a, x)"),
        ("uint8[2] x", "a = Cast<to=7>(x) y = Mul(a, a)"),
        ("bool[B, S] x", "a = Cast<to=7>(x) c = CumSum(a, axis) m = Mul(c, a) y = Add(m, one)"),
        (
            "float[B, S, 4] x",
            """s = Shape(x) b = Gather(s, zero) n = Gather(s, one) p = Mul(b, n)
               t = Concat<axis=0>(p, minus_one) y = Reshape(x, t)""",
        ),
        ("float[S] x", "s = Shape(x) h = Div(s, two) y = Slice(x, zero, h)"),
        (
            "float[S] x",
            """s = Shape(x) n = Gather(s, first) r = Range(first, n, step)
               c = Unsqueeze(r, one) y = LessOrEqual(r, c)""",
        ),
    ],
)
def test_indices_sizes_and_bounded_integers_are_accepted(inputs, body):
    assert not find_declined_types(inputs, body)


def test_float32_in_a_subgraph_is_declined_on_an_npu():
    body = """y = If(c) <
        then_branch = t () => (int8[2] a) { f = Cast<to=1>(x) s = Sqrt(f) a = Cast<to=3>(s) },
        else_branch = e () => (int8[2] b) { b = Neg(x) }>"""
    assert find_declined_types("bool c, int8[2] x", body, "QNN", "npu") == ["If"]


def test_contrib_product_is_declined_in_tf32(monkeypatch):
    monkeypatch.delenv("NVIDIA_TF32_OVERRIDE", raising=False)
    body = "y = com.microsoft.FusedMatMul(x, x)"
    assert find_declined_types("float[2, 2] x", body, "Tensorrt") == ["FusedMatMul"]


def test_size_above_the_assumed_bound_is_rejected_at_run_time():
    limits, descs = InputLimits(bounded=[0]), [TensorDesc(name="x", dtype="uint8", shape=("N",))]
    limits.check_inputs([np.empty(MAX_DYNAMIC_SIZE, np.uint8)], descs)
    with pytest.raises(hal.UnsupportedError, match=r"'x' has the shape \(4194305,\)"):
        limits.check_inputs([np.empty(MAX_DYNAMIC_SIZE + 1, np.uint8)], descs)
