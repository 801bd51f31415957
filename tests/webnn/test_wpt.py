"""The WebNN conformance cases of web-platform-tests, each at its own tolerance."""

import math

import numpy as np
import pytest

from hal import webnn
from hal.webnn.operators.specs import OPERATORS
from tests.webnn import wpt

INACCURATE_CASE = "batchNormalization options.axis=0 + gelu"
"""The exact result of this case is outside its tolerance, as a test below shows."""


@pytest.fixture(scope="module")
def cases(test_data):
    return wpt.load_cases(test_data)


def assert_cases_pass(context, cases, **build_options):
    """Run `cases`, assert that all pass, and return each with the backends of its plan."""
    results = [(case, *case.run(context, **build_options)) for case in cases]
    assert results
    assert [
        (c.name, mismatch) for c, _, mismatch in results if mismatch and c.name != INACCURATE_CASE
    ] == []
    return [(case, backends) for case, backends, _ in results]


def select_small_cases(cases):
    return [case for case in cases if "large" not in case.reasons]


def test_the_cases_cover_every_operator(cases):
    assert len(cases) == 2050
    assert {wpt.to_snake_case(case.file) for case in cases} == {*OPERATORS, "subgraph"}


def test_a_sample_on_cpu(context, cases):
    assert_cases_pass(context, select_small_cases(cases)[::7])


def test_a_sample_on_gpu(gpu_context, cases):
    assert any(
        backends == ["gpu"]
        for _, backends in assert_cases_pass(gpu_context, select_small_cases(cases)[::100])
    )


@pytest.mark.slow
def test_all_on_cpu(context, cases):
    assert_cases_pass(context, cases)


@pytest.mark.slow
def test_all_on_gpu(gpu_context, cases):
    float32_backends = [
        backends for case, backends in assert_cases_pass(gpu_context, cases) if case.is_float32
    ]
    assert float32_backends.count(["gpu"]) >= 0.8 * len(float32_backends)


@pytest.mark.slow
def test_constant_only_cases_on_gpu_with_one_operand_as_input(gpu_context, cases):
    constant_cases = [case for case in cases if not case.has_inputs]
    assert all(
        backends for _, backends in assert_cases_pass(gpu_context, constant_cases, feed_first=True)
    )


def test_the_exact_result_of_the_inaccurate_case_exceeds_its_tolerance(context, cases):
    case = next(case for case in cases if case.name == INACCURATE_CASE)
    x, mean, variance = (wpt.to_array(t).astype(float) for t in case.graph["inputs"].values())
    normalized = (x - mean[:, None, None]) / np.sqrt(variance[:, None, None] + 1e-5)
    exact = (normalized / 2 * np.vectorize(math.erfc)(-normalized / math.sqrt(2))).astype(
        np.float32
    )
    expected = wpt.to_array(case.graph["expectedOutputs"]["output"])
    assert wpt.compute_distance(exact, expected, "ULP") > case.tolerance["value"]

    builder = webnn.MLGraphBuilder(context)
    outputs, feed = case.build_outputs(builder)
    result = context.compute(builder.build(outputs), feed)["output"]
    assert wpt.compute_distance(result, exact, "ULP") <= case.tolerance["value"]


@pytest.mark.parametrize(
    ("actual", "expected", "ulps"),
    [
        (np.float32(0.0), np.float32(-0.0), 0),
        (np.float32(1), np.float32(1 + 2**-22), 2),
        (np.float16(2**-24), np.float16(-(2**-24)), 2),
        (np.float32("nan"), np.float32("nan"), 0),
        (np.float32("nan"), np.float32("inf"), math.inf),
        (np.uint64(2**63), np.uint64(2**63 + 1), 1),
    ],
)
def test_compute_distance_counts_ulps(actual, expected, ulps):
    assert wpt.compute_distance(np.array(actual), np.array(expected), "ULP") == ulps
