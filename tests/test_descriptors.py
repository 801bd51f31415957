import ml_dtypes
import numpy as np
import pydantic
import pytest
from onnx.reference import ReferenceEvaluator

from hal import OptionError, Options, QuantParams, TensorDesc
from hal.compare import Tolerance, compare_values
from hal.options import count_available_cpus
from tests.fakes import parse_model


@pytest.mark.parametrize("dtype", ["float32", "string", ml_dtypes.bfloat16, "int4", bool])
def test_a_descriptor_round_trips_through_json(dtype):
    desc = TensorDesc(
        name="x", dtype=dtype, shape=("n", None, 3), ranges={"n": (1, 8)}, layout="NWC"
    )
    assert TensorDesc.model_validate_json(desc.model_dump_json()) == desc
    assert desc.element_count is None


def test_sizes_and_quantization():
    quant = QuantParams(scales=[0.5, 2], zero_points=[3, 4], axis=0)
    desc = TensorDesc(name="x", dtype="uint16", shape=(2, 3), quant=quant)
    assert (desc.element_count, desc.byte_size, desc.quant.dtype) == (6, 12, np.uint16)
    assert TensorDesc.model_validate_json(desc.model_dump_json()) == desc
    with pytest.raises(pydantic.ValidationError, match="frozen"):
        desc.name = "y"


@pytest.mark.parametrize(
    "fields",
    [
        {"dtype": "float33"},
        {"shape": (-1,)},
        {"ranges": {"m": (1, 2)}},
        {"ranges": {"n": (2, 1)}},
        {"layout": "NCHW"},
        {"dtype": "float32", "quant": {"scales": [1]}},
        {"quant": {"scales": [0]}},
        {"quant": {"scales": [1], "zero_points": [200]}},
        {"quant": {"scales": [1, 2]}},
        {"quant": {"scales": [1, 2], "axis": 1}},
        {"quant": {"scales": [1, 2], "axis": 2}},
    ],
    ids=str,
)
def test_a_bad_descriptor_is_refused(fields):
    with pytest.raises(pydantic.ValidationError):
        TensorDesc(**{"dtype": "int8", "shape": ("n", 3)} | fields)


@pytest.mark.parametrize(("shape", "block"), [((), 0), ((6,), 0), ((4, 2), 4)])
def test_quantize_agrees_with_onnx(shape, block):
    rng = np.random.default_rng(0)
    x = rng.normal(0, 40, (4, 6)).astype(np.float32)
    scale, zero = np.float32(rng.uniform(0.2, 1, shape)), np.int8(rng.integers(-9, 9, shape))
    graph = f"""g (float[4, 6] x) => (int8[4, 6] q, float[4, 6] y) {{
        q = QuantizeLinear<block_size = {block}>(x, s, z)
        y = DequantizeLinear<block_size = {block}>(q, s, z) }}"""
    q, y = ReferenceEvaluator(parse_model(graph, s=scale, z=zero)).run(None, {"x": x})
    quant = QuantParams(
        scales=scale.ravel().tolist(),
        zero_points=zero.ravel().tolist(),
        axis=1 if shape else None,
        block_size=block or None,
    )
    np.testing.assert_array_equal(quant.quantize(x), q, strict=True)
    np.testing.assert_array_equal(quant.dequantize(q), y, strict=True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"backend": "cpu"}, "did you mean 'backends'"),
        ({"threads": 0}, "threads"),
        ({"power": "eco"}, "low-power"),
        ({"backends": []}, "backends"),
        ({"exclude": {"gpu": "Relu"}}, "exclude"),
    ],
)
def test_a_bad_option_is_named(options, message):
    with pytest.raises(OptionError, match=message):
        Options.parse(options)


def test_backends_default_to_the_environment(monkeypatch):
    monkeypatch.setenv("HAL_BACKENDS", "gpu, cpu")
    assert Options.parse({}).backends == ("gpu", "cpu")
    assert Options.parse({"backends": ["reference"]}).backends == ("reference",)


@pytest.mark.parametrize(("quota", "count"), [("max", 16), ("250000", 3), ("5000", 1)])
def test_threads_follow_the_mask_and_the_quota(tmp_path, monkeypatch, quota, count):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: set(range(16)), raising=False)
    (tmp_path / "cpu.max").write_text(f"{quota} 100000\n")
    assert count_available_cpus(tmp_path) == count


def test_compare_sees_what_a_tolerance_must_not_hide():
    loose = Tolerance(absolute=0.5)
    expected = np.array([1, np.nan, np.inf])
    assert compare_values(np.array([1.4, np.nan, np.inf]), expected, loose).ok
    assert compare_values(np.array([np.nan, np.nan, np.inf]), expected, loose).new_nan == 1
    assert not compare_values(np.array([1, np.nan, -np.inf]), expected, loose).ok
    assert "float32" in compare_values(expected.astype(np.float32), expected, loose).problem
    assert not compare_values(np.array([2**62]), np.array([2**62 + 1]), loose).ok
    assert not compare_values([expected], [expected, expected], loose).ok
