"""Rewrites the forms of TreeEnsembleClassifier for which ONNX Runtime's label or scores are wrong.

Its TreeEnsembleRegressor sums the votes correctly. `hal.ops.kernels.trees` states the semantics.
"""

from collections import Counter, defaultdict
from typing import Any

import numpy as np

from hal.plugin import Array, Mapper, Op

ML_DOMAIN = "ai.onnx.ml"


def find_classifier_bug(op: Op) -> str | None:
    """Return a description of the bug that the TreeEnsembleClassifier `op` triggers, if any."""
    class_count, transform = len(_get_labels(op)), op.attrs["post_transform"]
    has_negative_weights = bool((_get_floats(op, "class_weights") < 0).any())
    base_count = _get_floats(op, "base_values").size
    if class_count > 2:
        is_correct = base_count == class_count or (
            not base_count and (not has_negative_weights or _scores_every_class(op))
        )
    else:
        is_correct = (
            class_count == 2
            and set(op.attrs["class_ids"]) == {0}
            and base_count <= 1
            and (transform == "NONE" or (transform == "LOGISTIC" and has_negative_weights))
        )
    if is_correct:
        return None
    return f"computes wrong labels or scores for this {op.type} with {class_count} class(es)"


def rewrite_classifier(op: Op, mapper: Mapper) -> Any:
    """Return the label and scores as a regressor and standard operators, where those exist."""
    labels, transform = _get_labels(op), op.attrs["post_transform"]
    if transform not in ("NONE", "LOGISTIC", "SOFTMAX"):
        return None
    class_ids, base_values = op.attrs["class_ids"], _get_floats(op, "base_values")
    is_binary = len(labels) == 2 and len(set(class_ids)) == 1
    attributes = {
        name.replace("class_", "target_"): attribute.value
        for name, attribute in op.node.attributes.items()
        if name.startswith(("nodes_", "class_")) and attribute.value != ()
    }
    x = op.inputs[0] if op.inputs[0].dtype.kind == "f" else mapper.cast(op.inputs[0], "float32")
    attributes["n_targets"] = len(labels)
    (scores,) = mapper.add_node("TreeEnsembleRegressor", [x], attributes, domain=ML_DOMAIN)
    if base_values.size:
        scores = mapper.add("Add", scores, mapper.constant(base_values, "float32"))
    if is_binary:
        positive = mapper.add("Gather", scores, mapper.constant(class_ids[:1]), axis=1)
        is_probability = transform == "NONE" and (_get_floats(op, "class_weights") >= 0).all()
        negative = mapper.add("Sub", mapper.constant(is_probability, "float32"), positive)
        scores = mapper.add("Concat", negative, positive, axis=1)
    indices = mapper.add("ArgMax", scores, axis=1, keepdims=0)
    if transform == "LOGISTIC":
        scores = mapper.add("Sigmoid", scores)
    elif transform == "SOFTMAX":
        scores = mapper.add("Softmax", scores, axis=1)
    if not isinstance(labels[0], str):
        return [mapper.add("Gather", mapper.constant(labels), indices), scores]
    categories = {"cats_int64s": list(range(len(labels))), "cats_strings": labels}
    return [*mapper.add_node("CategoryMapper", [indices], categories, domain=ML_DOMAIN), scores]


def _get_labels(op: Op) -> list[Any]:
    return list(op.attrs.get("classlabels_int64s") or op.attrs.get("classlabels_strings", ()))


def _get_floats(op: Op, name: str) -> Array:
    return np.ravel(op.attrs.get(f"{name}_as_tensor", op.attrs.get(name, ())))


def _scores_every_class(op: Op) -> bool:
    """Return whether each class has a tree whose leaves all vote for it.

    ONNX Runtime never selects a class without a vote, although its score of 0 can be the highest.
    """
    attrs = op.attrs
    modes = zip(attrs["nodes_treeids"], attrs["nodes_modes"], strict=True)
    leaf_counts = Counter(tree for tree, mode in modes if mode == "LEAF")
    voting_leaves = defaultdict(set)
    votes = zip(attrs["class_treeids"], attrs["class_ids"], attrs["class_nodeids"], strict=True)
    for tree, class_id, leaf in votes:
        voting_leaves[tree, class_id].add(leaf)
    scored = {key[1] for key, leaves in voting_leaves.items() if len(leaves) == leaf_counts[key[0]]}
    return len(scored) == len(_get_labels(op))
