"""Expansions of contrib operators. The kit's `contrib` group checks their common forms."""

import subprocess
import sys

import numpy as np
import onnx
import onnx_ir as ir
import pytest

import hal
from hal.compilation.planning import plan_model
from hal.conformance.cases import iter_cases
from hal.conformance.tolerances import check_outputs
from hal.options import Options
from hal.reference import ReferenceBackend
from tests.fakes import parse_model

CASES = {case.id: case for case in iter_cases("contrib", 0)}
GQA = "com.microsoft.GroupQueryAttention"


def parse_contrib_model(text, opset=21, **weights):
    model = parse_model(text, opset, **weights)
    model.opset_import.add(domain="com.microsoft", version=1)
    model.opset_import.add(domain="acme", version=1)
    return model


def create_floats(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def run_model(model, backend, feed):
    with hal.compile(model, backends=[backend], cache=False) as compiled:
        return list(compiled.run(feed).values())


def assert_outputs_close(actual_outputs, expected_outputs):
    for actual, expected in zip(actual_outputs, expected_outputs, strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5, strict=True)


def assert_matches_cpu(model, **feed):
    assert not hal.explain(model, backends=["cpu"]).rewrites
    assert_outputs_close(run_model(model, "reference", feed), run_model(model, "cpu", feed))


def get_decline_reasons(model, backend="reference"):
    return [entry.reason for entry in hal.explain(model, backends=[backend]).declined]


def extract_reference_graph(model):
    placement = plan_model(hal.load(model), Options(backends=["reference"]))
    return placement.extract_graph(*placement.partitions).ir.graph


@pytest.mark.parametrize("case_id", list(CASES)[::7])
def test_expansion_gives_the_expected_outputs(case_id):
    case = CASES[case_id].build()
    check_outputs(case, [run_model(case.model, "reference", feed) for feed in case.feeds])


def test_loading_infers_every_output_without_a_backend():
    for case_id in (name for name in CASES if name.endswith("/static")):
        case = CASES[case_id].build()
        inferred = [(desc.dtype, desc.shape) for desc in hal.load(case.model, cache=False).outputs]
        assert inferred == [(y.dtype, y.shape) for y in case.expected_outputs[0]], case_id


def test_inference_leaves_onnx_usable_in_the_process(tmp_path):
    path = tmp_path / "model.onnx"
    onnx.save(CASES["contrib/Gelu/float32/plain/static"].build().model, path)
    script = f"import hal; hal.load({str(path)!r}, cache=False).outputs; import onnx.reference"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


@pytest.mark.parametrize("attributes", ["do_rotary=1", "causal=0"])
def test_group_query_attention_with_only_dynamic_sizes(attributes):
    model = parse_contrib_model(
        f"""g (float[B, S, D] q, float[B, 1, P, H] past, int32[B] last, int32 total, int64[B, S] ids)
            => (y, k, v) {{
            y, k, v = {GQA}<num_heads=2, kv_num_heads=1, {attributes}>
                (q, "", "", past, past, last, total, cosines, sines, ids) }}""",
        cosines=create_floats(20, 8),
        sines=create_floats(20, 8)[::-1],
    )
    assert_matches_cpu(
        model,
        q=create_floats(2, 3, 64),
        past=create_floats(2, 1, 0, 16),
        last=np.int32([2, 2]),
        total=np.array(3, np.int32),
        ids=np.int64([[4, 5, 6], [4, 5, 6]]),
    )


def parse_decoder(outputs="y, k, v"):
    return parse_contrib_model(
        f"""g (float[1, 1, 32] q, float[1, 1, 4, 8] past, int32[1] last, int32 total) => ({outputs}) {{
            y, k, v = {GQA}<num_heads=2, kv_num_heads=1>(q, "", "", past, past, last, total) }}"""
    )


def create_decoder_feed(last, total):
    arrays = {"q": create_floats(1, 1, 32), "past": create_floats(1, 1, 4, 8)}
    return arrays | {"last": np.int32([last]), "total": np.array(total, np.int32)}


def test_unused_cache_positions_may_hold_nan():
    feed = create_decoder_feed(2, 3)
    feed["past"][:, :, 2:] = np.nan
    assert_matches_cpu(parse_decoder(), **feed)


@pytest.mark.parametrize(("last", "total"), [(-1, 5), (5, 5), (5, 6)])
def test_seqlens_that_do_not_fit_the_cache_raise(last, total):
    with pytest.raises(hal.HalError):
        run_model(parse_decoder(), "reference", create_decoder_feed(last, total))


def test_declared_present_shape_makes_the_expansion_static():
    model = parse_decoder("y, float[1, 1, 5, 8] k, float[1, 1, 5, 8] v")
    outputs = [value for node in extract_reference_graph(model) for value in node.outputs]
    assert all(value.shape.is_static() for value in outputs)
    assert_matches_cpu(model, **create_decoder_feed(4, 5))


def test_packed_multi_head_attention_equals_the_unpacked_form():
    def run_attention(backend, **feed):
        inputs = ", ".join(f"float{list(x.shape)} {name}" for name, x in feed.items())
        node = f"y = com.microsoft.MultiHeadAttention<num_heads=2>({', '.join(feed)})"
        return run_model(parse_contrib_model(f"g ({inputs}) => (y) {{ {node} }}"), backend, feed)

    packed = create_floats(2, 3, 2, 3, 4)
    q, k, v = (packed[:, :, :, index].reshape(2, 3, 8) for index in range(3))
    expected = run_attention("cpu", q=q, k=k, v=v)
    for backend in ("reference", "cpu"):
        assert_outputs_close(run_attention(backend, q=packed), expected)
        assert_outputs_close(run_attention(backend, q=q, k=packed[:, :, :, 1:]), expected)


def test_statistics_outputs():
    model = parse_contrib_model(
        """g (float[2, 3, 8] x) => (a, inverse, b, mean, skip_inverse) {
            a, inverse = SimplifiedLayerNormalization(x, scale)
            b, mean, skip_inverse = com.microsoft.SkipLayerNormalization(x, x, scale) }""",
        scale=create_floats(8),
    )
    x = create_floats(2, 3, 8)
    _, inverse, _, mean, skip_inverse = run_model(model, "reference", {"x": x})
    rows = {"axis": -1, "keepdims": True}
    expected = [((x * x).mean(**rows) + 1e-5) ** -0.5, 2 * x.mean(**rows), 0.5 / x.std(**rows)]
    assert_outputs_close([inverse, mean, skip_inverse], expected)


@pytest.mark.parametrize("opset", [11, 13, 21])
def test_nodes_in_subgraphs_are_expanded(opset):
    model = parse_contrib_model(
        """g (bool condition, float[N, 4] x) => (y) { y = If(condition) <
            then_branch = a () => (float[N, 4] t) { t = com.microsoft.BiasGelu(x, bias) },
            else_branch = b () => (float[N, 4] e) { e = com.microsoft.QuickGelu(x) }> }""",
        opset,
        bias=create_floats(4),
    )
    for condition in (True, False):
        assert_matches_cpu(model, condition=np.array(condition), x=create_floats(3, 4))


@pytest.mark.parametrize(
    ("node", "cause"),
    [
        ("Attention<num_heads=2, do_rotary=1>(x, w)", "attribute do_rotary=1"),
        ("Attention<num_heads=3>(x, w)", "attribute 'num_heads'"),
        ("Attention(x, w)", "attribute 'num_heads'"),
        ("MultiHeadAttention<num_heads=2>(x, x, x, , , , , , i)", "input 'past_sequence_length'"),
        ("MatMulNBits<K=8, N=2, bits=3, block_size=16>(x, b, s)", "attribute bits=3"),
        ("MatMulNBits<K=8, N=3, block_size=16>(x, b, s)", "input 'B' has 16 elements"),
        ("MatMulNBits<K=8, N=2, block_size=16>(x, b, s, , i)", "input 'g_idx'"),
        ("Gelu<future=1>(x)", "attribute 'future'"),
        ("Gelu(x, x)", "input at index 1"),
        ("BiasGelu(x)", "input 'bias' is missing"),
    ],
)
def test_decline_names_the_attribute_or_input(node, cause):
    model = parse_contrib_model(
        f"g (float[1, 2, 8] x, int32[8] i) => (float y) {{ y = com.microsoft.{node} }}",
        w=create_floats(8, 24),
        b=np.zeros((2, 1, 8), np.uint8),
        s=create_floats(2, 1),
    )
    (reason,) = get_decline_reasons(model)
    assert cause in reason


def parse_quantized_layer(opset=21):
    return parse_contrib_model(
        """g (float[N, 256] x) => (y) { y = com.microsoft.MatMulNBits
            <K=256, N=64, bits=4, block_size=32, accuracy_level=4>(x, weights, scales) }""",
        opset,
        weights=np.random.default_rng(0).integers(0, 256, (64, 8, 16), np.uint8),
        scales=create_floats(64, 8),
    )


@pytest.mark.parametrize(("opset", "dtype"), [(21, ir.DataType.UINT4), (17, ir.DataType.UINT8)])
def test_weights_stay_integers(opset, dtype):
    constants = extract_reference_graph(parse_quantized_layer(opset)).initializers.values()
    assert [v.dtype for v in constants if v.const_value.size > 64 * 8] == [dtype]


def test_plan_reports_the_expansion_and_the_accuracy_level():
    (rewrite,) = hal.explain(parse_quantized_layer(), backends=["reference"]).rewrites
    assert "expanded into standard operators" in rewrite.how
    assert "compute exactly where accuracy_level" in rewrite.how


@pytest.mark.parametrize("is_packed", [False, True])
def test_automatic_selection_expands_weights_only_if_they_stay_packed(is_packed, monkeypatch):
    monkeypatch.setattr(ReferenceBackend, "last_resort", False)
    monkeypatch.setattr(ReferenceBackend, "keeps_weights_packed", is_packed)
    plan = plan_model(
        hal.load(parse_quantized_layer()), Options(), backend_names=["reference"]
    ).plan
    assert bool(plan.partitions) == is_packed
    assert any("several times their size" in entry.reason for entry in plan.declined) != is_packed


def test_expansions_share_a_constant():
    model = parse_contrib_model(
        """g (float[1, 2, 8] x, int64[1, 2] ids) => (z) {
            y = com.microsoft.RotaryEmbedding(x, ids, cache, cache)
            z = com.microsoft.RotaryEmbedding(y, ids, cache, cache) }""",
        cache=create_floats(100, 4),
    )
    constants = extract_reference_graph(model).initializers.values()
    assert [value.name for value in constants if value.const_value.size == 400] == ["cache"]


@pytest.mark.parametrize(
    ("node", "causes"),
    [
        ("acme.Unknown", ["no implementation of acme.Unknown", "depend on acme.Unknown"]),
        ("NonZero", ["an output shape of NonZero depends on data"]),
    ],
)
def test_decline_for_an_unknown_shape_names_its_origin(node, causes):
    model = parse_contrib_model(f"g (float[4] x) => (z) {{ y = {node}(x) z = Abs(y) }}")
    reasons = get_decline_reasons(model, "npu_sim")
    assert all(cause in reason for cause, reason in zip(causes, reasons, strict=True))
