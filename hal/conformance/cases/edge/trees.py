"""Tree classifiers, whose label must be the class with the highest score."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from hal.conformance.case import CaseData
from hal.conformance.cases.edge.registry import parse_case, register_cases


class _Classifier(NamedTuple):
    """One split with the leaves 1 and 2. `scores` has the untransformed row of each leaf."""

    labels: list[int]
    votes: list[tuple[int, int, float]]
    """The leaf, the class id and the weight of each vote."""
    scores: list[list[float]]
    transform: str = "NONE"
    base_values: tuple[float, ...] = ()


_ONE_SCORE = [(1, 0, 0.25), (2, 0, 0.75)]
_CLASSIFIERS = {
    "binary-probability": _Classifier([3, 7], _ONE_SCORE, [[0.75, 0.25], [0.25, 0.75]]),
    "binary-logistic": _Classifier([3, 7], _ONE_SCORE, [[-0.25, 0.25], [-0.75, 0.75]], "LOGISTIC"),
    "binary-base-value": _Classifier(
        [3, 7], _ONE_SCORE, [[0.375, -0.375], [-0.125, 0.125]], "LOGISTIC", (-0.625,)
    ),
    "two-classes": _Classifier(
        [3, 7], [*_ONE_SCORE, (1, 1, 0.75), (2, 1, 0.25)], [[0.25, 0.75], [0.75, 0.25]]
    ),
    "single-class": _Classifier([7], _ONE_SCORE, [[0.25], [0.75]]),
    "class-without-votes": _Classifier(
        [3, 7, 9], [(1, 0, -1.0), (1, 1, -2.0), (2, 1, 1.0)], [[-1, -2, 0], [0, 1, 0]]
    ),
}


@register_cases("TreeEnsembleClassifier", "labels", variants=list(_CLASSIFIERS))
def build_tree_classifier(_: str, dtype: str, variant: str) -> CaseData:
    labels, votes, raw_scores, transform, base_values = _CLASSIFIERS[variant]
    leaves, class_ids, weights = map(list, zip(*votes, strict=True))
    base_attribute = f"base_values = {list(base_values)}," if base_values else ""
    node = f"""y, scores = ai.onnx.ml.TreeEnsembleClassifier<{base_attribute}
        nodes_treeids = [0, 0, 0], nodes_nodeids = [0, 1, 2], nodes_featureids = [0, 0, 0],
        nodes_modes = ["BRANCH_LEQ", "LEAF", "LEAF"], nodes_values = [0.5, 0.0, 0.0],
        nodes_truenodeids = [1, 0, 0], nodes_falsenodeids = [2, 0, 0],
        class_treeids = {[0] * len(votes)}, class_nodeids = {leaves}, class_ids = {class_ids},
        class_weights = {weights}, classlabels_int64s = {labels},
        post_transform = "{transform}">(x)"""
    scores = np.array(raw_scores, np.float32)
    if transform == "LOGISTIC":
        scores = 1 / (1 + np.exp(-scores))
    expected = np.array(labels, np.int64)[scores.argmax(axis=1)], scores
    feed = {"x": np.array([[0], [1]], dtype)}
    return parse_case(node, feed, lambda x: expected, outputs="y, scores")
