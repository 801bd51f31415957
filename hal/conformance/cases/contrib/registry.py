"""Registers contrib cases, and builds the model of each."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from hal.conformance.case import Case, CaseData
from hal.descriptors import Array

_OPSETS = (21, 17, 14, 25, 11, 23)
_DYNAMIC_SIZES = ((2, 3), (3, 5))
"""The batch size and the sequence length in each run of a case with dynamic sizes."""


@dataclass
class Run:
    """The random data and the sizes of one run. Constants are the same in each run of a case."""

    op_type: str
    dtype: np.dtype[Any]
    batch_size: int
    length: int
    input_rng: np.random.Generator
    constant_rng: np.random.Generator

    def create_input(self, *shape: int) -> Array:
        """Return normally distributed values that differ between runs."""
        return self.input_rng.standard_normal(shape).astype(self.dtype)

    def create_weight(self, *shape: int, scale: float = 1) -> Array:
        """Return normally distributed values that are the same in each run."""
        return (self.constant_rng.standard_normal(shape) * scale).astype(self.dtype)


@dataclass
class NodeData:
    """A node's operands in one run. None omits an input or an output."""

    inputs: Mapping[str, Array | None]
    expected_outputs: Sequence[Array | None]
    """float64 arrays are rounded to the type of the case."""
    constant_names: str = ""
    attributes: Mapping[str, Any] = field(default_factory=dict)
    length_name: str | None = None
    """An int32 scalar that the model computes from the shape of a mask, unless it is constant."""


_Formula = Callable[..., NodeData]
_VARIANTS: list[tuple[str, str, _Formula, int]] = []


def register_variants(
    op_type: str, variants: Mapping[str, Mapping[str, Any]], *, min_opset: int = 11
) -> Callable[[_Formula], _Formula]:
    """Register a function that takes a `Run` and, as keywords, the options of each variant."""

    def register_function(formula: _Formula) -> _Formula:
        for name, options in variants.items():
            _VARIANTS.append((op_type, name, partial(formula, **options), min_opset))
        return formula

    return register_function


def iter_contrib_cases(seed: int) -> Iterator[Case]:
    """Yield `contrib/OPERATOR/DTYPE/VARIANT/static` and `.../dynamic`, in various opsets."""
    forms = (("float32", False), ("float32", True), ("float16", False))
    for variant_index, (op_type, name, formula, min_opset) in enumerate(_VARIANTS):
        for form_index, (dtype, is_dynamic) in enumerate(forms):
            case_id = f"contrib/{op_type}/{dtype}/{name}/{'dynamic' if is_dynamic else 'static'}"
            opset = max(_OPSETS[(variant_index + 2 * form_index) % len(_OPSETS)], min_opset)
            key = [zlib.crc32(case_id.encode()), seed]
            sizes = _DYNAMIC_SIZES if is_dynamic else _DYNAMIC_SIZES[:1] * 2
            build = partial(_build_case, formula, op_type, np.dtype(dtype), opset, key, sizes)
            yield Case(case_id, build, f"{op_type} (contrib)", dtype)


def _build_case(
    formula: _Formula,
    op_type: str,
    dtype: np.dtype[Any],
    opset: int,
    key: list[int],
    sizes: Sequence[tuple[int, int]],
) -> CaseData:
    create_rng = np.random.default_rng
    runs = [
        formula(Run(op_type, dtype, *run_sizes, create_rng([*key, index]), create_rng(key)))
        for index, run_sizes in enumerate(sizes, 1)
    ]
    graph, first_run = onnx.GraphProto(name=op_type), runs[0]
    feeds: list[dict[str, Any]] = [{} for _ in runs]
    for name, array in first_run.inputs.items():
        if array is None:
            continue
        arrays = [np.asarray(run.inputs[name]) for run in runs]
        is_fixed = all(np.array_equal(array, other) for other in arrays)
        if is_fixed and name in first_run.constant_names.split():
            graph.initializer.append(numpy_helper.from_array(array, name))
            continue
        input_name = name
        if name == first_run.length_name:
            input_name, arrays = f"{name}_mask", [np.ones(length, np.int32) for length in arrays]
            graph.node.append(helper.make_node("Size", [input_name], [f"{name}_int64"]))
            graph.node.append(
                helper.make_node("Cast", [f"{name}_int64"], [name], to=onnx.TensorProto.INT32)
            )
        axes = zip(*(other.shape for other in arrays), strict=True)
        shape = [axis[0] if len(set(axis)) == 1 else None for axis in axes]
        element_type = helper.np_dtype_to_tensor_dtype(array.dtype)
        graph.input.append(helper.make_tensor_value_info(input_name, element_type, shape))
        for feed, other in zip(feeds, arrays, strict=True):
            feed[input_name] = other
    input_names = ["" if array is None else name for name, array in first_run.inputs.items()]
    while not input_names[-1]:
        input_names.pop()
    output_names = ["" if y is None else f"y{i}" for i, y in enumerate(first_run.expected_outputs)]
    domain = "" if op_type == "SimplifiedLayerNormalization" else "com.microsoft"
    graph.node.append(
        helper.make_node(op_type, input_names, output_names, domain=domain, **first_run.attributes)
    )
    graph.output.extend(onnx.ValueInfoProto(name=name) for name in output_names if name)
    model = helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", opset)])
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    expected = [
        [y.astype(dtype) if y.dtype == np.float64 else y for y in outputs if y is not None]
        for outputs in (run.expected_outputs for run in runs)
    ]
    return CaseData(model, feeds, expected_outputs=expected)


def to_float64(array: Array | None) -> Array:
    """Return an operand for a formula. An omitted one is 0."""
    return np.asarray(0 if array is None else array, np.float64)
