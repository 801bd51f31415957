"""Reads class labels, and finds a classifier's top predictions."""

import json
from collections.abc import Mapping, Sequence
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from hal.descriptors import FrozenModel, TensorDesc
from hal.errors import InputError, format_names


class Prediction(FrozenModel):
    """One class for one row of the batch. The score is the model's own output."""

    row: int
    index: int
    label: str
    score: float


def read_labels(path: Path) -> list[str]:
    """Read the labels in a JSON file, or in a UTF-8 text file with one label per line."""
    try:
        if path.suffix.lower() == ".json":
            labels = _parse_json_labels(json.loads(path.read_bytes()))
        else:
            labels = [line.strip() for line in path.read_text("utf-8-sig").strip().split("\n")]
    except UnicodeDecodeError as error:
        raise InputError(f"the labels in {path} are not UTF-8 text: save them as UTF-8") from error
    except json.JSONDecodeError as error:
        raise InputError(f"{path} is not valid JSON: {error}") from error
    except (OSError, ValueError, RecursionError) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"cannot read the labels in {path}: {cause}") from error
    if not any(labels):
        raise InputError(f"{path} contains no labels")
    return labels


def _parse_json_labels(labels: Any) -> list[str]:
    """Return the labels in a list, an object keyed by class index, or a Hugging Face config."""
    if isinstance(labels, dict):
        labels = labels.get("id2label", labels)
    if isinstance(labels, dict) and labels.keys() == set(map(str, range(len(labels)))):
        labels = [labels[str(index)] for index in range(len(labels))]
    if not isinstance(labels, list):
        raise ValueError(
            'it must contain a list of labels, or an object with the keys "0", "1", ...'
        )
    return [" ".join(map(str, name)) if isinstance(name, list) else str(name) for name in labels]


def find_top_classes(
    results: Mapping[str, Any], descs: Sequence[TensorDesc], labels: list[str], count: int
) -> list[Prediction]:
    """Return the top `count` classes of each row, from the first output with a score per label.

    A list of ImageNet's 1,000 classes also matches a model with a leading "background" class, and
    vice versa.
    """
    arrays = {d.name: results[d.name] for d in descs if isinstance(results[d.name], np.ndarray)}
    candidates = [labels]
    if labels[0].lower() == "background":
        candidates.append(labels[1:])
    elif len(labels) == 1000:
        candidates.append(["background", *labels])
    for candidate, desc in product(candidates, descs):
        scores = arrays.get(desc.name)
        if scores is None or scores.dtype.kind == "O":
            continue
        if (np.squeeze(scores).shape or (1,))[-1] == len(candidate):
            real_scores = desc.quant.dequantize(scores) if desc.quant else scores.astype(np.float64)
            return [
                Prediction(row=row, index=index, label=candidate[index], score=values[index])
                for row, values in enumerate(real_scores.reshape(-1, len(candidate)))
                for index in np.argsort(-values, kind="stable")[:count].tolist()
            ]
    shapes = format_names(f"{name} {list(array.shape)}" for name, array in arrays.items())
    raise InputError(
        f"there are {len(labels)} labels, but no output has that many classes: {shapes}"
    )
