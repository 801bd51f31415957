"""The operators that the NPU runs, by family. Importing a family registers its rules."""

from hal.plugin import DeclineError, Op
from hal_npu_sim.compiler.lowering import RULES, Lowering, require
from hal_npu_sim.compiler.ops import activations, elementwise, layout, matrix, pooling, resize

__all__ = ["activations", "elementwise", "layout", "lower_op", "matrix", "pooling", "resize"]


def lower_op(lowering: Lowering, op: Op) -> None:
    """Add the tasks of `op` to `lowering`, or raise `DeclineError`."""
    if op.domain or op.type not in RULES:
        raise DeclineError(f"the NPU has no command for {f'{op.domain}.{op.type}'.lstrip('.')}")
    require(op.inputs and op.outputs and op.inputs[0] and op.outputs[0], "it lacks an operand")
    lowering.begin_layer(op.name if op.name in op.user_names else op.user_names[0], op.type)
    RULES[op.type](lowering, op)
