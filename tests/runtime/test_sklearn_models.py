"""Models as scikit-learn exports them: operators without type inference, and maps as outputs."""

import numpy as np
import pytest

import hal
from hal.compare import compare_values, get_tolerance
from tests.fakes import parse_model

ML_DOMAIN = ', "ai.onnx.ml": 1'
X = np.float32([[1, 2], [4, 3]])
PIPELINE = """g (float[N, 2] x, bool c) => (seq(map(int64, float)) y) {
    a = ai.onnx.ml.Imputer<imputed_value_floats = [0.0], replaced_value_float = -1.0>(x)
    b = ai.onnx.ml.Scaler<offset = [0.0], scale = [2.0]>(a)
    d = Add(b, a)  p = ai.onnx.ml.Normalizer<norm = "L1">(d)
    %s
    y = ai.onnx.ml.ZipMap<classlabels_int64s = [4, 5]>(q)
}"""
BRANCH = (
    "q = If(c) <then_branch = t () => (u) { u = Abs(p) }, else_branch = e () => (v) { v = Neg(p) }>"
)


@pytest.mark.parametrize(
    ("backends", "step"),
    [("cpu", BRANCH), ("cpu", "q = Abs(p)"), ("reference,cpu", "q = Abs(p)")],
)
def test_a_pipeline_runs_on_one_backend_or_partitioned(backends, step):
    compiled = hal.compile(parse_model(PIPELINE % step, domains=ML_DOMAIN), backends=backends)
    rows = compiled.run({"x": X, "c": np.array(True)})["y"]
    assert rows == [pytest.approx({4: 1 / 3, 5: 2 / 3}), pytest.approx({4: 4 / 7, 5: 3 / 7})]


def test_a_pipeline_passes_verify():
    proto = parse_model(PIPELINE % "q = Abs(p)", domains=ML_DOMAIN)
    assert hal.verify(proto, {"x": X, "c": np.array(True)}).ok


@pytest.mark.parametrize(
    ("other", "is_match"),
    [({"b": 0.75, "a": 0.2500001}, True), ({"a": 0.75, "b": 0.25}, False), ({"a": 0.25}, False)],
)
def test_maps_may_differ_by_rounding_only(other, is_match):
    rows = [{"a": 0.25, "b": 0.75}]
    assert compare_values([other], rows, get_tolerance(rows)).ok == is_match


def test_the_reference_declines_multiclass_svm_probabilities():
    text = """g (float[N, 2] x) => (int64[N] label, float[N, 3] scores) {
        label, scores = ai.onnx.ml.SVMClassifier<classlabels_ints = [0, 1, 2], prob_a = [1.0, 1.0, 1.0]>(x) }"""
    plan = hal.explain(parse_model(text, domains=ML_DOMAIN), backends="reference")
    assert "past two classes" in plan.declined[0].reason
