"""The operator lowerings, by family. One entry defines both whether and how an operator runs."""

from hal.codegen.ops import (  # noqa: F401 (each module registers its operators)
    attention,
    convolution,
    elementwise,
    fourier,
    indexing,
    linear,
    movement,
    pooling,
    quantized,
    recurrent,
    reductions,
    resize,
    sampling,
    sorting,
)
from hal.codegen.ops.node import LOWERINGS, Node

__all__ = ["LOWERINGS", "Node"]
