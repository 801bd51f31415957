"""Collects kernels, chooses the layouts of their results, and enforces the target's limits."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from hal.codegen.expressions import (
    FLOAT,
    INT,
    UINT,
    DType,
    Expression,
    Formula,
    Opcode,
    copy_value,
)
from hal.codegen.kernels.indexed import Indexed
from hal.codegen.kernels.kernel import Elementwise, Kernel, KernelBody, Step
from hal.codegen.kernels.reduction import Reduction, ReductionPass, create_combiner
from hal.codegen.symbolic import broadcast_shapes, estimate_size, is_static, multiply_sizes
from hal.codegen.target import Target
from hal.codegen.views import Buffer, View
from hal.ops.sizes import Size, min_size
from hal.plugin import DeclineError


class Builder:
    """The interface that lowerings call. Each kernel does one thing; fusion merges them later."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self.kernels: list[Kernel] = []
        self.node_name = ""
        """The user's name for the node that is being lowered."""
        self.fused_node_names: list[str] = []
        """The user's other nodes that it replaces."""
        self.error_buffer = Buffer(UINT, 1)
        """A kernel that finds invalid data stores a code from `register_error` here."""
        self.error_messages: list[str] = []
        self.guards: dict[Size, str] = {}
        """The sizes that must not be negative at run time, each with the assumption it checks."""

    def allocate(self, dtype: DType, shape: Sequence[Size], order: Sequence[int] = ()) -> View:
        """Return a tensor that is yet to be written."""
        return View.from_buffer(Buffer(dtype, multiply_sizes(shape)), shape, order)

    def broadcast(self, view: View, shape: Sequence[Size]) -> View:
        """Expand `view` to `shape`. A dynamic size is assumed to match, not to be 1."""
        for size, expected in zip(reversed(view.shape), reversed(shape), strict=False):
            if size != 1:
                self.require_equal(size, expected)
        return view.expand(shape)

    def map(self, formula: Formula, *operands: View, dtype: DType | None = None) -> View:
        """Apply an element-wise formula, with broadcasting, in its largest operand's layout."""
        shape = broadcast_shapes(*(view.shape for view in operands))
        largest = max(operands, key=lambda view: (estimate_size(view.count), not view.is_constant))
        order = largest.expand(shape).order if largest.count == multiply_sizes(shape) else ()
        result = self.allocate(operands[0].dtype if dtype is None else dtype, shape, order)
        self.assign(result, formula, *operands)
        return result

    def assign(self, destination: View, formula: Formula, *operands: View) -> None:
        """Write an element-wise formula to part or all of a new tensor."""
        if destination.count:
            order, shape = destination.order, destination.shape
            views = tuple(self.broadcast(view, shape).select_axes(order) for view in operands)
            step = Step(formula, views, destination.select_axes(order))
            self.add_kernel(Elementwise(destination.count), step)

    def compute(
        self, body: KernelBody, dtype: DType, shape: Sequence[Size], order: Sequence[int] = ()
    ) -> View:
        """Return the result of a body whose positions enumerate `shape` in this order of axes."""
        result = self.allocate(dtype, shape, order)
        if result.count:
            self.add_kernel(body, Step(None, (), View.from_buffer(result.buffer, [result.count])))
        return result

    def compute_indexed(self, body: Indexed) -> View:
        """Return the result of a body that has one thread for each element."""
        return self.compute(body, body.dtype, body.shape, body.order)

    def create_range(self, size: Size) -> View:
        """Return 0, 1, ... `size - 1` as int32."""
        if isinstance(size, int):
            return View.from_function(INT, [size], lambda: np.arange(size, dtype=INT))
        body = Indexed("range", INT, [size], lambda _, indices: indices[0].cast(INT), [])
        return self.compute_indexed(body)

    def reshape(self, view: View, shape: Sequence[Size]) -> View:
        """Return another shape, through a copy only if no strides can express it."""
        self.require_equal(view.count, multiply_sizes(shape))
        if reshaped := view.reshape(shape):
            return reshaped
        if view.is_constant and is_static(*shape):
            return View.from_function(view.dtype, shape, view.to_array)
        return View.from_buffer(self.make_contiguous(view).buffer, shape)

    def make_contiguous(self, view: View) -> View:
        """Return the same values as a whole row-major buffer."""
        if view.is_whole_buffer:
            return view
        result = self.allocate(view.dtype, view.shape)
        self.assign(result, copy_value, view)
        return result

    def reduce(
        self,
        reduction: ReductionPass,
        axes: Sequence[int],
        *operands: View,
        dtype: DType | None = None,
    ) -> View:
        """Reduce over `axes`, which remain with size 1. The first operand has the full shape.

        Floats yield float32, unless `dtype` says otherwise.
        """
        first = operands[0]
        dtype = get_accumulator_dtype(first.dtype) if dtype is None else dtype
        shape = [1 if axis in axes else size for axis, size in enumerate(first.shape)]
        if first.count:
            order = sorted(first.order, key=lambda axis: axis in axes)
            views = [self.broadcast(view, first.shape).select_axes(order) for view in operands]
            passes = [reduction._replace(finalize=copy_value)]
            row_count, length = multiply_sizes(shape), _count_reduced_elements(first, axes)
            body = Reduction(passes, views, row_count, length, dtype, self.target)
            while body.part_count != 1:
                views, length = [self.compute(body, dtype, body.extents)], body.part_count
                passes, is_last = [ReductionPass(reduction.kind)], not is_static(length)
                body = Reduction(
                    passes, views, row_count, length, dtype, self.target, None, is_last
                )
            self.require_at_most(length, body.max_part_length, "the length of a reduction")
            result = self.compute(body, dtype, shape, order)
        else:
            result = self.allocate(dtype, shape)
            self.assign(result, lambda: create_combiner(reduction.kind, dtype).identity)
        return result if reduction.finalize is copy_value else self.map(reduction.finalize, result)

    def compute_statistics(
        self, x: View, axes: Sequence[int], passes: Sequence[ReductionPass]
    ) -> list[View]:
        """Return the result of each pass over `axes` of a float tensor."""
        results: list[View] = []
        for reduction_pass in passes:
            results.append(self.reduce(reduction_pass, axes, x, *results))
        return results

    def normalize(
        self, x: View, axes: Sequence[int], passes: Sequence[ReductionPass], formula: Formula
    ) -> View:
        """Return a formula of `x` and its statistics, as float32. Short rows take one kernel."""
        order = sorted(x.order, key=lambda axis: axis in axes)
        length = _count_reduced_elements(x, axes)
        row_count = multiply_sizes(size for axis, size in enumerate(x.shape) if axis not in axes)
        body = Reduction(
            passes, [x.select_axes(order)], row_count, length, FLOAT, self.target, formula
        )
        if estimate_size(length) > body.max_part_length:
            return self.map(formula, x, *self.compute_statistics(x, axes, passes), dtype=FLOAT)
        self.require_at_most(length, body.max_part_length, "the length of a normalization")
        return self.compute(body, FLOAT, x.shape, order)

    def register_error(self, message: str) -> Expression:
        """Return the code that makes the run raise an `InputError` with this message."""
        self.error_messages.append(f"node {self.node_name!r}: {message}")
        # As an argument, so that equal kernels of different nodes share their code.
        return Expression(Opcode.ARGUMENT, UINT, (), len(self.error_messages))

    def add_kernel(self, body: KernelBody, *epilogue: Step) -> None:
        """Add a kernel, or raise `DeclineError` if the target cannot run it."""
        node_names, target = [self.node_name, *self.fused_node_names], self.target
        kernel = Kernel(body, list(epilogue), node_names)
        for view in body.inputs:
            if not view.count:
                raise DeclineError("an input is empty, but the result is not")
            if not is_static(view.count):
                margin = view.count - min_size(multiply_sizes(body.extents), 1)
                self._add_guard(margin, "an input is empty only if the result is")
        if isinstance(count := body.iteration_count, int) and count > target.max_loop_iterations:
            raise DeclineError(
                f"one thread would loop {count:,} times, past the limit of "
                f"{target.max_loop_iterations:,}"
            )
        self.require_at_most(count, target.max_loop_iterations, "the iteration count of a thread")
        buffers = *kernel.inputs, *kernel.outputs
        if len(buffers) > target.max_kernel_buffers:
            raise DeclineError(f"it needs more than {target.max_kernel_buffers} buffers at once")
        for buffer in buffers:
            self.require_buffer(buffer)
        self.kernels.append(kernel)

    def require_buffer(self, buffer: Buffer) -> None:
        """Raise `DeclineError` unless a kernel can access `buffer`."""
        if reason := self.target.check_dtype(buffer.dtype):
            raise DeclineError(reason)
        size = buffer.count * self.target.get_element_dtype(buffer).itemsize
        limit = self.target.max_buffer_bytes
        if isinstance(size, int) and size > limit:
            raise DeclineError(
                f"a tensor of {size:,} bytes is past the device's limit of {limit:,} for a buffer"
            )
        self.require_at_most(size, limit, "the byte size of a tensor")

    def require_at_most(self, size: Size, limit: Size, description: str) -> None:
        """Check `size <= limit` now if possible, and otherwise add a run-time guard."""
        margin = limit - size
        if not isinstance(margin, int):
            self._add_guard(margin, f"{description}, {size}, is at most {limit}")
        elif margin < 0:
            raise DeclineError(f"{description}, {size}, is past the limit of {limit}")

    def require_equal(self, size: Size, expected: Size) -> None:
        """Check that two sizes are equal now if possible, and otherwise add run-time guards."""
        if size != expected:
            if is_static(size - expected):
                raise DeclineError(f"the sizes {size} and {expected} do not match")
            for margin in (size - expected, expected - size):
                self._add_guard(margin, f"{size} equals {expected}")

    def _add_guard(self, margin: Size, assumption: str) -> None:
        self.guards.setdefault(margin, f"node {self.node_name!r}: {assumption}")


def get_accumulator_dtype(dtype: DType) -> DType:
    """Return the type of intermediate results: float32 for any float."""
    return FLOAT if dtype.kind == "f" else dtype


def _count_reduced_elements(view: View, axes: Sequence[int]) -> Size:
    return multiply_sizes(size for axis, size in enumerate(view.shape) if axis in axes)
