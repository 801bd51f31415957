"""The attention kernel, and the recognition of decomposed transformer operators."""

import numpy as np
import pytest

import hal
from hal_gpu.compiler import attention_schedule
from tests import real_models
from tests.fakes import parse_model

LOWEST = np.finfo(np.float32).min


def compute_attention(query, key, value, bias):
    """The definition, in float64. A row of -inf yields zeros."""
    key, value = (np.repeat(x, query.shape[1] // x.shape[1], 1).astype(float) for x in (key, value))
    scores = query @ key.swapaxes(2, 3) / np.sqrt(query.shape[3]) + bias
    weights = np.exp(scores - np.maximum(scores.max(3, keepdims=True), LOWEST))
    return weights / np.maximum(weights.sum(3, keepdims=True), 1) @ value


def create_model(body, inputs, output="float[?, ?, ?, ?] y", opset=23, **weights):
    signature = ", ".join(
        f"{'bool' if x.dtype == bool else 'float'}{list(x.shape)} {name}"
        for name, x in inputs.items()
    )
    return parse_model(f"model ({signature}) => ({output}) {{ {body} }}", opset, **weights)


def create_heads(rng, query_count, key_count, head_size=8, value_size=8):
    shapes = {
        "q": (2, 6, query_count, head_size),
        "k": (2, 2, key_count, head_size),
        "v": (2, 2, key_count, value_size),
    }
    return {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}


def get_kinds(executor):
    return [dispatch.kind for dispatch in executor._program.dispatches]


@pytest.fixture(params=[None, *attention_schedule._HARDWARE_TILINGS], ids=str)
def tiling(request, monkeypatch):
    """The adapter's own tiling, and those of real GPUs."""
    if request.param:
        monkeypatch.setattr(attention_schedule, "_SOFTWARE_TILING", request.param)


@pytest.mark.usefixtures("tiling")
@pytest.mark.parametrize(
    ("sizes", "mask"),
    [((1, 131, 8, 8), "boolean"), ((19, 19, 6, 7), "causal"), ((7, 40, 1, 2), "bias")],
)
def test_attention_matches_its_definition(compile_on_gpu, rng, sizes, mask):
    inputs = create_heads(rng, *sizes)
    inputs["q"] *= 4
    is_visible = np.tri(*sizes[:2], dtype=bool)
    if mask != "causal":
        is_visible = rng.random((2, 6 if mask == "bias" else 1, *sizes[:2])) < 0.6
        is_visible[0, :, 0] = False
        is_visible[1, :, 0, :5] = False
    bias = np.where(is_visible, 0, LOWEST if mask == "bias" else -np.inf).astype(np.float32)
    body = (
        "y = Attention<is_causal=1>(q, k, v)" if mask == "causal" else "y = Attention(q, k, v, m)"
    )
    masks = {"boolean": {"m": is_visible}, "bias": {"m": bias}}.get(mask, {})
    actual = compile_on_gpu(create_model(body, inputs | masks)).run(inputs | masks)["y"]
    np.testing.assert_allclose(actual, compute_attention(*inputs.values(), bias), atol=1e-5)


def test_scores_are_never_stored(compile_on_gpu, get_executor, rng):
    inputs = create_heads(rng, 512, 512)
    compiled = compile_on_gpu(create_model("y = Attention<is_causal=1>(q, k, v)", inputs))
    assert get_kinds(get_executor(compiled, *inputs.values())) == ["attention"]
    (partition,) = compiled.profile(inputs).partitions
    assert partition.counters["working_bytes"] < 3 * sum(x.nbytes for x in inputs.values())
    last_queries = inputs["q"][:, :, -1:]
    expected = compute_attention(last_queries, inputs["k"], inputs["v"], 0)
    np.testing.assert_allclose(compiled.run(inputs)["y"][:, :, -1:], expected, atol=1e-5)


@pytest.mark.parametrize(("key_count", "is_fused"), [(4, False), (256, True)])
def test_large_heads_are_fused_only_if_the_scores_exceed_a_binding(
    compile_on_gpu, get_executor, override_target, rng, key_count, is_fused
):
    override_target(binding_bytes=300_000)
    inputs = create_heads(rng, 32, key_count, head_size=68)
    compiled = compile_on_gpu(create_model("y = Attention(q, k, v)", inputs))
    assert ("attention" in get_kinds(get_executor(compiled, *inputs.values()))) == is_fused
    expected = compute_attention(*inputs.values(), 0)
    np.testing.assert_allclose(compiled.run(inputs)["y"], expected, atol=1e-5)


def test_decomposed_attention_is_one_kernel_with_the_names_of_the_user(compile_on_gpu, rng):
    inputs = {name: rng.standard_normal((2, 3, 8, 8), np.float32) for name in "qkv"}
    inputs["mask"] = np.zeros((2, 1, 1, 8), np.float32)
    inputs["mask"][0] = inputs["mask"][1, ..., 5:] = -np.inf
    inputs["q"][1, 0, 0, 0] = np.nan
    body = """[scores] s = MatMul(q, k)  [masked] m = Add(s, mask)
        [weights] w = Softmax<axis=3>(m)  [context] y = MatMul(w, v)"""
    model = create_model(body, inputs, opset=11)
    compiled = compile_on_gpu(model)
    expected = hal.compile(model, backends=["cpu"], cache=False).run(inputs)["y"]
    assert np.isnan(expected[0]).all()
    np.testing.assert_allclose(compiled.run(inputs)["y"], expected, atol=1e-5)
    profile = str(compiled.profile(inputs))
    assert "attention" in profile
    assert "scores" in profile
    assert "hal::" not in profile


def test_causal_attention_with_a_growing_cache(compile_on_gpu, rng):
    text = """model (float[2, 6, S, 8] q, float[2, 2, S, 8] k, float[2, 2, S, 8] v,
        float[2, 2, P, 8] past_k, float[2, 2, P, 8] past_v)
        => (float[?, ?, ?, ?] y, float[?, ?, ?, ?] all_k, float[?, ?, ?, ?] all_v) {
        y, all_k, all_v = Attention<is_causal=1>(q, k, v, "", past_k, past_v)
    }"""
    compiled = compile_on_gpu(parse_model(text, 23))
    key = value = np.zeros((2, 2, 0, 8), np.float32)
    for length in (5, 1, 4):
        inputs = create_heads(rng, length, length) | {"past_k": key, "past_v": value}
        is_visible = np.tri(length, key.shape[2] + length, key.shape[2], dtype=bool)
        key, value = (np.concatenate([inputs[f"past_{x}"], inputs[x]], 2) for x in "kv")
        expected = compute_attention(inputs["q"], key, value, np.where(is_visible, 0, -np.inf))
        np.testing.assert_allclose(compiled.run(inputs)["y"], expected, atol=1e-5)


@pytest.mark.download
def test_the_operators_of_minilm_are_recognized(assert_matches_cpu, get_executor):
    inputs = real_models.create_inputs("minilm", batch=2, length=11)
    inputs["attention_mask"][0, 7:] = 0
    compiled = assert_matches_cpu(real_models.get_model_path("minilm"), inputs, 1e-4)
    kinds = get_kinds(get_executor(compiled, *inputs.values()))
    assert kinds.count("attention") == 6
    assert kinds.count("reduce") <= 2  # two stages over the mask, and none for a mean
