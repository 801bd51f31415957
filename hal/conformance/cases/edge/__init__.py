"""Edge cases of kernels and graph optimizers on which released engines have failed.

Each case computes its expected outputs from a formula, without `hal.ops.kernels`. So this group
also tests the `reference` backend and constant folding.
"""

from hal.conformance.cases.edge import (  # noqa: F401 (importing them registers their cases)
    empty,
    fusions,
    geometry,
    precision,
    quantization,
    trees,
)
from hal.conformance.cases.edge.registry import get_edge_cases

__all__ = ["get_edge_cases"]
