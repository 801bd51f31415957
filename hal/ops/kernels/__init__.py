"""Evaluates ONNX in numpy: `onnx.reference`, with its incorrect or slow kernels replaced.

The reference backend, constant folding and the conformance kit's expected values use this package.
It must not import `hal.ops.window` or `hal.ops.resize`, so that the kit can detect errors in them.
"""

from hal.ops.kernels import (  # noqa: F401 (importing a module registers its kernels)
    control_flow,
    convolution,
    indexing,
    integers,
    label_encoder,
    normalization,
    pointwise,
    pooling,
    quantization,
    recurrent,
    resize,
    sampling,
    signals,
    trees,
)
from hal.ops.kernels.evaluator import Evaluator, evaluate_node, is_implemented

__all__ = ["Evaluator", "evaluate_node", "is_implemented"]
