"""Cases of ONNX Runtime's contrib operators.

Each case computes its expected outputs from a float64 formula that shares no code with the
expansions. `cpu` runs the operators natively, so ONNX Runtime checks those formulas.
"""

from hal.conformance.cases.contrib import (  # noqa: F401 (importing them registers their cases)
    attention,
    group_query_attention,
    layers,
    quantized,
)
from hal.conformance.cases.contrib.registry import iter_contrib_cases

__all__ = ["iter_contrib_cases"]
