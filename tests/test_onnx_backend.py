"""The `onnx.backend` adapter, and onnx's node cases through it."""

import re

import numpy as np
import onnx
import pytest
from onnx.backend.test.runner import Runner

import hal
from hal import onnx_backend
from hal.conformance.cases.onnx_nodes import convert_test_data, load_onnx_tests
from tests.fakes import CHAIN, compute_chain, parse_model

RANDOM_CASES = r"test_(bernoulli.*|training_dropout(_default)?(_mask)?)"
"""Their expected values are one draw from numpy's generator, which no backend has to reproduce."""

KNOWN_FAILURES = {
    r"test_dft_inverse(_opset19)?": "the expected values have 2e-7 where the exact ones are 0",
    r"test_logsoftmax_small_log_probability_float(32|64)_axis_-?\d(_expanded(_ver18)?)?": "log(1 + tiny) rounds to 0",
    r"test_sce_small_loss_float(32|64)_(none|sum|mean)(_expanded)?": "log(1 + tiny) rounds to 0",
    r"test_geglu_tanh(_expanded)?": "one element near 0 is off by 3e-7",
    r"test_attention_4d_causal_fp16": "one element is off by two float16 ULPs",
}
"""Each is a rounding error, which does not justify a fallback to the slow reference."""


def test_inputs_and_outputs_are_accessible_by_index_and_name():
    x = np.float32([[1, -2, 3, -4]])
    prepared = onnx_backend.prepare(parse_model(CHAIN), backends=["cpu"])
    for inputs in ([x], {"x": x}, x):
        outputs = prepared.run(inputs)
        assert outputs[0] is outputs["y"]
        np.testing.assert_allclose(outputs.y, compute_chain(x), rtol=1e-6)
    with pytest.raises(hal.InputError, match=r"takes the inputs \['x'\], but got 2"):
        prepared.run([x, x])


def test_run_node_follows_the_opset():
    node, x = (
        onnx.helper.make_node("Softmax", ["x"], ["y"], axis=1),
        np.zeros((1, 2, 2), np.float32),
    )
    assert onnx_backend.run_node(node, [x])[0].max() == 0.5
    assert onnx_backend.run_node(node, [x], opset_version=11)[0].max() == 0.25


def test_unsupported_devices_and_models_are_rejected():
    custom = parse_model("g (float x) => (float y) { y = a.Unknown(x) }", domains=', "a": 1')
    assert (onnx_backend.is_compatible(parse_model(CHAIN)), onnx_backend.is_compatible(custom)) == (
        True,
        False,
    )
    assert not onnx_backend.supports_device("CUDA")
    with pytest.raises(hal.OptionError, match="backends="):
        onnx_backend.prepare(parse_model(CHAIN), "CUDA")


def test_cpu_dft_is_accurate_in_low_magnitude_bins():
    x = np.sin(np.arange(400, dtype=np.float32) * np.float32(np.pi / 10)).reshape(1, -1, 1)
    (y,) = onnx_backend.run_node(onnx.helper.make_node("DFT", ["x"], ["y"]), [x], backends="cpu")
    exact = np.fft.fft(x.ravel().astype(np.float64))
    np.testing.assert_allclose(y[0, :, 0] + 1j * y[0, :, 1], exact, rtol=1e-6, atol=1e-9)


def run_case(case):
    """Return the error message, or None if `case` passes."""
    try:
        for inputs, expected in case.data_sets:
            outputs = onnx_backend.run_model(
                case.model, convert_test_data(inputs), backends=["cpu", "reference"], cache=False
            )
            for expected_value, actual_value in zip(
                convert_test_data(expected), outputs, strict=True
            ):
                assert isinstance(expected_value, list) == isinstance(actual_value, list)
                pair = (
                    (expected_value, actual_value)
                    if isinstance(expected_value, list)
                    else ([expected_value], [actual_value])
                )
                Runner.assert_similar_outputs(*pair, case.rtol, case.atol)
    except (AssertionError, hal.HalError) as error:
        return str(error)
    return None


@pytest.mark.slow
def test_onnx_node_cases_pass_on_cpu_with_reference_fallback():
    cases = [case for case in load_onnx_tests() if not re.fullmatch(RANDOM_CASES, case.name)]
    failures = {case.name: reason for case in cases if (reason := run_case(case))}
    known_failures = {
        case.name
        for case in cases
        for pattern in KNOWN_FAILURES
        if re.fullmatch(pattern, case.name)
    }
    assert {name: reason for name, reason in failures.items() if name not in known_failures} == {}
    assert known_failures - set(failures) == set()
    assert len(cases) - len(failures) >= 2150
