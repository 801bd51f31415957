"""Elementwise tasks: each output element depends only on the inputs at the same index."""

from collections.abc import Sequence

from hal_npu_sim import commands as isa
from hal_npu_sim.compiler.lowering import Lowering
from hal_npu_sim.compiler.tasks import Access
from hal_npu_sim.compiler.tensors import Tensor

_COMMAND_RANK = 3


def add_elementwise_task(
    lowering: Lowering,
    operation: isa.Operation,
    inputs: Sequence[Tensor],
    out: Tensor,
    table: Tensor | None = None,
) -> None:
    """Add an elementwise task, in the output's memory order and with as few axes as possible."""
    tensors = [tensor.transpose(out.order) for tensor in (*inputs, out)]
    shape = _merge_axes(tensors)
    shape = [1] * (_COMMAND_RANK - len(shape)) + shape
    *inputs, out = (lowering.reshape_tensor(tensor, shape) for tensor in tensors)
    outer_rank = len(shape) - _COMMAND_RANK
    reads = [_create_unbroadcast_access(tensor) for tensor in inputs]
    if table:
        reads.append(Access(table[(None,) * outer_rank], *[None] * (outer_rank + 1)))
    lowering.add_task(operation, reads, out, outer_rank=outer_rank)


def _merge_axes(tensors: Sequence[Tensor]) -> list[int]:
    """Return the common shape, with adjacent axes merged where contiguous in every tensor."""
    shape: list[int] = []
    previous_strides: list[int] = []
    for axis, size in enumerate(tensors[0].shape):
        strides = [tensor.array.strides[axis] for tensor in tensors]
        if size > 1:
            shape.append(
                size
                * (shape.pop() if previous_strides == [stride * size for stride in strides] else 1)
            )
            previous_strides = strides
    return shape


def _create_unbroadcast_access(tensor: Tensor) -> Access:
    """Return an access that loads only the distinct elements. The command broadcasts them."""
    strides = tensor.array.strides
    distinct = tensor[tuple(slice(None if stride else 1) for stride in strides)]
    return Access(distinct, *(axis if stride else None for axis, stride in enumerate(strides)))
