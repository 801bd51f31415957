"""Variants of the generated cases in which the sizes of the inputs are not known in advance."""

from dataclasses import replace
from functools import partial

import onnx

from hal.conformance.case import Case, CaseData


def create_dynamic_case(case: Case) -> Case:
    """Return `case` with dynamic input dimensions. It has no cell in the support table."""
    return Case(f"{case.id}/dynamic", partial(_build_dynamic_data, case))


def erase_dimensions(model: onnx.ModelProto) -> onnx.ModelProto:
    """Return a copy of `model` without the sizes of its inputs and outputs.

    An input's size of 1 is kept, because it determines how the input is broadcast.
    """
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    del copy.graph.value_info[:]
    for values, kept_size in ((copy.graph.input, 1), (copy.graph.output, None)):
        for value in values:
            for dim in value.type.tensor_type.shape.dim:
                if dim.HasField("dim_value") and dim.dim_value != kept_size:
                    dim.Clear()
    return copy


def _build_dynamic_data(case: Case) -> CaseData:
    data = case.build()
    return replace(data, model=erase_dimensions(data.model))
