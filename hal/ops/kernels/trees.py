"""TreeEnsembleClassifier, whose label is always the class with the highest score.

A class's score is its base value plus its votes. The standard does not define the binary form that
converters write: two labels, with all votes for one class id. Their sum `s` is then the score of
the second label. The first has `1 - s` if the leaves hold probabilities, and `-s` otherwise.
"""

from __future__ import annotations

from collections import defaultdict
from typing import Any

import numpy as np
from onnx.reference.ops.aionnxml import _common_classifier as transforms
from onnx.reference.ops.aionnxml.op_tree_ensemble_helper import TreeEnsemble

from hal.descriptors import Array
from hal.ops.kernels.evaluator import register_kernel

_TRANSFORMS: dict[str, Any] = {
    "NONE": np.asarray,
    "LOGISTIC": lambda scores: np.exp(-np.logaddexp(0, -scores)),
    "PROBIT": transforms.probit,
    "SOFTMAX": transforms.softmax,
    "SOFTMAX_ZERO": transforms.softmax_zero,
}


@register_kernel("TreeEnsembleClassifier", domain="ai.onnx.ml")
def classify_with_trees(x: Array, *, post_transform: str, **attributes: Any) -> tuple[Array, Array]:
    attributes = {name.removesuffix("_as_tensor"): value for name, value in attributes.items()}
    strings = attributes.get("classlabels_strings")
    labels = np.array(strings, object) if strings else np.array(attributes["classlabels_int64s"])
    scores = _sum_votes(np.atleast_2d(x), len(labels), attributes)
    scores += np.ravel(attributes.get("base_values", 0))
    if len(labels) == 2 and len(class_ids := set(attributes["class_ids"])) == 1:
        positive = scores[:, class_ids.pop()]
        is_probability = post_transform == "PROBIT" or (
            post_transform == "NONE" and min(attributes["class_weights"]) >= 0
        )
        scores = np.stack([float(is_probability) - positive, positive], axis=1)
    transformed = _TRANSFORMS[post_transform](scores.copy()) if scores.size else scores
    return labels[scores.argmax(axis=1)], transformed.astype(np.float32)


def _sum_votes(x: Array, class_count: int, attributes: dict[str, Any]) -> Array:
    """Return the sum of the votes for each row of `x` and each class."""
    tree_ids, node_ids = attributes["nodes_treeids"], attributes["nodes_nodeids"]
    votes = defaultdict(list)
    columns = (attributes[f"class_{name}"] for name in ("treeids", "nodeids", "ids", "weights"))
    for tree_id, node_id, class_id, weight in zip(*columns, strict=True):
        votes[tree_id, node_id].append((class_id, weight))
    defaults = {"nodes_missing_value_tracks_true": [0] * len(node_ids)}
    ensemble: Any = TreeEnsemble(**defaults | attributes)  # type: ignore[no-untyped-call]
    scores = np.zeros((len(x), class_count))
    leaf_indices = ensemble.leave_index_tree(x if x.dtype.kind == "f" else x.astype(np.float32))
    for row, indices in zip(scores, leaf_indices, strict=True):
        for index in indices:
            for class_id, weight in votes[tree_ids[index], node_ids[index]]:
                row[class_id] += weight
    return scores
