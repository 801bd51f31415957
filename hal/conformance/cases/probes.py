"""Single layers of a realistic size. The contract's checks run those that the backend supports."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from hal.conformance.case import CaseData
from hal.conformance.case_builder import CaseBuilder, Shape
from hal.conformance.cases import qdq
from hal.conformance.distributions import Normal

_POINTWISE_ARITIES = (("Add", 2), ("Relu", 1), ("Mul", 2), ("Neg", 1), ("Abs", 1), ("Sigmoid", 1))
_DTYPES = ("float32", "int8", "uint8", "float16")


def iter_layer_probes(seed: int, batch_size: int | str = 2) -> Iterator[CaseData]:
    """Yield, for each dtype, layers with weights and then pointwise operators."""
    for dtype in _DTYPES:
        layers = (("MatMul", (96, 256), (256, 192)), ("Conv", (16, 32, 32), (24, 16, 3, 3)))
        for op_type, shape, weight_shape in layers:
            case = CaseBuilder("probe", op_type, dtype, seed=seed)
            if case.dtype.kind == "f":
                real = case.add_input((batch_size, *shape))
                case.add(op_type, real, case.add_weight(weight_shape, Normal(0.1)))
            else:
                x = qdq.add_input(case, (batch_size, *shape))
                qdq.add_linear_layer(case, op_type, x, weight_shape, axis=int(op_type == "MatMul"))
            yield case.build()
        yield from _iter_pointwise_cases(dtype, (batch_size, 16, 32, 32))


def iter_pointwise_probes(shape: Shape = (), byte_size: int = 0) -> Iterator[CaseData]:
    """Yield pointwise operators on `shape` or, if that is empty, on one row of `byte_size`."""
    for dtype in _DTYPES:
        yield from _iter_pointwise_cases(dtype, shape or (1, byte_size // np.dtype(dtype).itemsize))


def _iter_pointwise_cases(dtype: str, shape: Shape) -> Iterator[CaseData]:
    for op_type, arity in _POINTWISE_ARITIES:
        case = CaseBuilder("probe", op_type, dtype)
        if case.dtype.kind == "f":
            case.add(op_type, *(case.add_input(shape) for _ in range(arity)))
        else:
            inputs = [qdq.add_dequantize(case, qdq.add_input(case, shape)) for _ in range(arity)]
            qdq.add_quantize(case, case.add(op_type, *inputs), *qdq.choose_parameters(case, rms=2))
        yield case.build()
