"""onnx's node tests: unmodified, and with every input except the first as a constant."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Iterator
from functools import cache, partial
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper

from hal.compare import Tolerance
from hal.conformance.case import Case, CaseData
from hal.descriptors import get_dtype_name

_RANDOM_OP_PREFIXES = ("Bernoulli", "Multinomial", "Random")


@cache
def load_onnx_tests() -> list[Any]:
    """Return all of onnx's node tests. Generating them takes seconds, so the result is cached."""
    from onnx.backend.test.loader import load_model_tests

    random_state = np.random.get_state()  # The tests seed the global generator.
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        tests = load_model_tests(kind="node")
    np.random.set_state(random_state)
    return tests


def iter_node_cases(with_constants: bool) -> Iterator[Case]:
    """Yield the tests that have a deterministic result."""
    for test in load_onnx_tests():
        nodes, name = test.model.graph.node, test.name.removeprefix("test_")
        if any(
            node.op_type.startswith(_RANDOM_OP_PREFIXES) for node in nodes
        ) or _is_random_dropout(name):
            continue
        inputs, outputs = map(convert_test_data, test.data_sets[0])
        operator = nodes[0].op_type if len(nodes) == 1 and "_expanded" not in name else ""
        weights = [x for x in inputs[1:] if isinstance(x, np.ndarray)]
        if with_constants and not (operator and weights and len(test.data_sets) == 1):
            continue
        dtype_operands = (inputs[1:] if operator == "Where" else inputs) or outputs
        yield Case(
            f"{'constant' if with_constants else 'node'}/{operator or 'graph'}/{name}",
            partial(_build_case, test, with_constants),
            operator,
            get_dtype_name(dtype_operands[0].dtype)
            if isinstance(dtype_operands[0], np.ndarray)
            else "other",
        )


def _is_random_dropout(name: str) -> bool:
    return name.startswith("training_dropout") and "zero_ratio" not in name


def _build_case(test: Any, with_constants: bool) -> CaseData:
    """Convert one of onnx's tests."""
    model = copy.deepcopy(test.model) if with_constants else test.model
    names = [value.name for value in model.graph.input]
    feeds = [
        dict(zip(names, convert_test_data(inputs), strict=True)) for inputs, _ in test.data_sets
    ]
    for index in range(len(names) - 1, 0, -1) if with_constants else ():
        if model.graph.input[index].type.HasField("tensor_type"):
            array = feeds[0].pop(names[index])
            model.graph.initializer.append(numpy_helper.from_array(array, names[index]))
            del model.graph.input[index]
    onnx_outputs = [convert_test_data(outputs) for _, outputs in test.data_sets]
    tolerance = Tolerance(relative=test.rtol, absolute=test.atol)
    return CaseData(model, feeds, onnx_outputs, tolerance)


def convert_test_data(value: Any) -> Any:
    """Convert onnx's test data to model inputs or outputs: arrays, lists of them, or None."""
    if isinstance(value, onnx.TensorProto):
        return numpy_helper.to_array(value)
    if isinstance(value, list | tuple):
        return list(map(convert_test_data, value))
    if value is None or isinstance(value, dict):
        return value
    array = np.asarray(value)
    return array.astype(object) if array.dtype.kind == "U" else array
