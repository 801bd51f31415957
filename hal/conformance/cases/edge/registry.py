"""Registers edge cases, and builds their models from ONNX's text syntax."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from itertools import product
from typing import Any

import numpy as np
import onnx
import onnx.parser
from onnx import helper, numpy_helper

from hal.compare import Tolerance
from hal.conformance.case import Case, CaseData, Feed

BuildFunction = Callable[..., CaseData]
_CASES: list[Case] = []


def register_cases(
    operators: str, kind: str, dtypes: str = "float32", variants: Sequence[str] = ()
) -> Callable[[BuildFunction], BuildFunction]:
    """Register `edge/OPERATOR/DTYPE/KIND[/VARIANT]` for each combination of the arguments.

    The builder is called with the operator, the dtype and, if there are `variants`, one of them.
    The operator "graph" marks a case of several operators, which the support table leaves out.
    """

    def register_function(build: BuildFunction) -> BuildFunction:
        suffixes: list[tuple[str, ...]] = [(variant,) for variant in variants] or [()]
        for operator, dtype, suffix in product(operators.split(), dtypes.split(), suffixes):
            case_id = "/".join(("edge", operator, dtype, kind, *suffix))
            builder = partial(build, operator, dtype, *suffix)
            _CASES.append(Case(case_id, builder, "" if operator == "graph" else operator, dtype))
        return build

    return register_function


def get_edge_cases() -> list[Case]:
    """Return the cases of the `edge` group."""
    return list(_CASES)


def parse_case(
    nodes: str,
    feeds: Feed | list[Feed],
    compute_expected: Callable[..., Any],
    *,
    constants: dict[str, Any] | None = None,
    outputs: str = "y",
    opset: int = 17,
    tolerance: Tolerance | None = None,
) -> CaseData:
    """Return a case whose graph has `nodes`, and an input for each key of a feed.

    A size that differs between `feeds` is dynamic. `compute_expected` takes the arrays of one feed
    as keywords, and returns the output or a tuple of outputs.
    """
    feeds = feeds if isinstance(feeds, list) else [feeds]
    graph = onnx.parser.parse_graph(f"edge () => ({outputs}) {{ {nodes} }}")
    for name, array in feeds[0].items():
        sizes = zip(*(feed[name].shape for feed in feeds), strict=True)
        shape = [size[0] if len(set(size)) == 1 else None for size in sizes]
        element_type = helper.np_dtype_to_tensor_dtype(array.dtype)
        graph.input.append(helper.make_tensor_value_info(name, element_type, shape))
    for name, value in (constants or {}).items():
        graph.initializer.append(numpy_helper.from_array(np.asarray(value), name))
    opsets = [helper.make_opsetid("", opset)]
    if "ai.onnx.ml" in nodes:
        opsets.append(helper.make_opsetid("ai.onnx.ml", 4))
    results = (compute_expected(**feed) for feed in feeds)
    expected = [list(map(np.asarray, r if isinstance(r, tuple) else [r])) for r in results]
    model = helper.make_model_gen_version(graph, opset_imports=opsets)
    return CaseData(model, feeds, tolerance=tolerance, expected_outputs=expected)
