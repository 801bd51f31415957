"""An adapter's limits and types, as `hal.codegen` needs them."""

from __future__ import annotations

from dataclasses import dataclass

from hal.codegen.target import Target as CodegenTarget
from hal.plugin import Op
from hal_gpu.target import MAX_LOOP_ITERATIONS, DType, Target, get_storage_dtype

_WORKGROUP_SIZE = 64
_WEIGHT_PANEL_WIDTH = 16
"""It suits every tiling."""

_EMULATED_INT64_OPERATORS = """
    Abs Add Cast CastLike Concat ConstantOfShape CumSum DepthToSpace Equal Expand Flatten Gather
    GatherElements GatherND Greater GreaterOrEqual Identity Less LessOrEqual Mul Neg OneHot Pad
    Range Reshape Slice SpaceToDepth Split Squeeze Sub TensorScatter Tile Transpose Trilu Unsqueeze
    Where
"""
"""The operators whose kernels need only the functions of int64_emulation.wgsl."""
_INDEX_OPERATORS = {"ArgMax", "ArgMin", "ScatterElements", "ScatterND", "TopK"}
"""The operators that accept emulated int64 as indices, but not as their first input."""


@dataclass(frozen=True)
class WgslTarget(CodegenTarget):
    """The code generator's view of one adapter."""

    adapter: Target

    def get_storage_dtype(self, dtype: DType) -> DType | None:
        return get_storage_dtype(dtype)

    def check_dtype(self, dtype: DType) -> str | None:
        return self.adapter.check_dtype(dtype)

    def check_operator(self, op: Op) -> str | None:
        if op.type in _INDEX_OPERATORS:
            operands = op.inputs[:1]
        else:
            operands = [
                operand
                for operand in filter(None, (*op.inputs, *op.outputs))
                if not operand.is_constant and operand.size_values is None
            ]
        is_emulated = any(self.adapter.is_emulated(operand.dtype) for operand in operands)
        if is_emulated and op.type not in _EMULATED_INT64_OPERATORS.split():
            return f"{op.type} of int64 needs the feature shader-int64, which this adapter lacks"
        return None


def create_codegen_target(adapter: Target, has_cooperative_reductions: bool = False) -> WgslTarget:
    """Return the target of an adapter."""
    return WgslTarget(
        name="gpu",
        max_buffer_bytes=adapter.tensor_bytes,
        max_kernel_buffers=adapter.bindings,
        max_loop_iterations=MAX_LOOP_ITERATIONS,
        group_size=_WORKGROUP_SIZE,
        has_cooperative_reductions=has_cooperative_reductions,
        weight_panel_width=_WEIGHT_PANEL_WIDTH,
        adapter=adapter,
    )
