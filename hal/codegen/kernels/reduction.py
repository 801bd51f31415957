"""Reductions of an element-wise formula, optionally followed by a pass over the same elements."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import reduce
from typing import Literal, NamedTuple

from hal.codegen.addressing import compute_address, load
from hal.codegen.expressions import (
    VECTOR_WIDTH,
    DType,
    Expression,
    Formula,
    Opcode,
    copy_value,
    propagate_nan,
    select,
    to_expression,
)
from hal.codegen.kernels.kernel import KernelBody
from hal.codegen.statements import EXTENT, GROUP_INDEX, THREAD_INDEX, FunctionBuilder, Grid
from hal.codegen.symbolic import estimate_size, is_multiple, is_static, may_be_less
from hal.codegen.target import Target
from hal.codegen.views import View
from hal.ops.sizes import Size, ceil_divide
from hal.plugin import get_integer_range

_ITERATIONS_PER_PASS = 1024
"""Longer reductions take several kernels, which bounds both loops and rounding errors."""
_SATURATING_THREAD_COUNT = 2**15
_TERMS_PER_BLOCK = 256

ReductionKind = Literal["sum", "product", "max", "min"]


class Combiner(NamedTuple):
    """An associative operation and its identity element."""

    combine: Formula
    identity: Expression


def create_combiner(kind: ReductionKind, dtype: DType) -> Combiner:
    """Return the combiner of a reduction over `dtype`. "max" and "min" propagate NaN."""
    if kind in ("sum", "product"):
        opcode = Opcode.ADD if kind == "sum" else Opcode.MULTIPLY
        return Combiner(opcode, to_expression(int(kind == "product"), dtype))
    if dtype.kind == "b":
        opcode = Opcode.OR if kind == "max" else Opcode.AND
        return Combiner(opcode, to_expression(kind == "min", dtype))
    opcode = Opcode.MAX if kind == "max" else Opcode.MIN
    bounds = get_integer_range(dtype) or (-math.inf, math.inf)
    return Combiner(
        lambda a, b: propagate_nan(a, propagate_nan(b, opcode(a, b))),
        to_expression(bounds[kind == "min"], dtype),
    )


class Accumulator:
    """Emits a serial reduction of `term_count` terms.

    Long float reductions have two levels, because the rounding error of one running sum grows
    with the number of terms. Compensated summation would turn an infinity into NaN.
    """

    def __init__(self, code: FunctionBuilder, combiner: Combiner, term_count: Size) -> None:
        self._code, self._combiner = code, combiner
        self._result = code.declare("result", combiner.identity)
        is_blocked = self._result.dtype.kind == "f" and may_be_less(_TERMS_PER_BLOCK, term_count)
        self._block_total = code.declare("block_total", combiner.identity) if is_blocked else None

    @property
    def value(self) -> Expression:
        """The reduction of the terms so far."""
        if self._block_total is None:
            return self._result
        return self._combiner.combine(self._block_total, self._result)

    def add_term(self, term: Expression, index: Expression) -> None:
        """Emit the statements that add `term`, whose zero-based number is `index`."""
        code = self._code
        if self._block_total:
            with code.branch(Opcode.EQUAL(index % _TERMS_PER_BLOCK, 0)):
                code.assign(self._block_total, self.value)
                code.assign(self._result, self._combiner.identity)
        code.assign(self._result, self._combiner.combine(self._result, code.bind("term", term)))


class ReductionPass(NamedTuple):
    """One reduction over a row."""

    kind: ReductionKind
    term: Formula = copy_value
    """Takes the operands, then the earlier passes' results."""
    finalize: Formula = copy_value
    """Takes the combined result."""
    takes_index: bool = False
    """Whether `term` takes the element's index in the row as its last argument."""


class _Element(NamedTuple):
    row_index: Expression
    mask: Expression | None
    operands: list[Expression]


class _ThreadRange(NamedTuple):
    """The elements of one thread: those of `row` from `start`, in steps, up to `end`."""

    row: Expression
    lane: Expression
    start: Expression
    end: Expression
    is_active: Expression


class Reduction(KernelBody):
    """Reduces each row, the last `length` elements of the operands, to `part_count` results.

    With `output_formula`, which takes the operands and all passes' results, it yields one result
    for each element instead. `length` must then be at most `max_part_length`.
    """

    def __init__(
        self,
        passes: Sequence[ReductionPass],
        operands: Sequence[View],
        row_count: Size,
        length: Size,
        dtype: DType,
        target: Target,
        output_formula: Formula | None = None,
        is_single_part: bool = False,
    ) -> None:
        self.passes, self.inputs, self.output_formula = passes, operands, output_formula
        self.kind = "normalise" if output_formula else "reduce"
        self.row_count, self.length, self.dtype = row_count, length, dtype
        self._has_ragged_end = not is_multiple(length, VECTOR_WIDTH)
        self._width = 1 if self._has_ragged_end and is_static(length) else VECTOR_WIDTH
        """The adjacent elements of one iteration. Combining them first reduces rounding errors."""
        # Adjacent threads should read adjacent elements.
        is_contiguous = any(stride == 1 for _, stride in operands[0].merged_axes[-1:])
        self._lane_count = 1
        """The threads that share a row."""
        if target.has_cooperative_reductions and (
            is_contiguous or estimate_size(row_count) < _SATURATING_THREAD_COUNT
        ):
            vector_count = max(estimate_size(length) // VECTOR_WIDTH, 1)
            self._lane_count = min(target.group_size, 2 ** int(math.log2(vector_count)))
        self.max_part_length = _ITERATIONS_PER_PASS * self._lane_count * self._width
        is_single_part = is_single_part or output_formula is not None
        self.part_count = 1 if is_single_part else ceil_divide(length, self.max_part_length)
        self.iteration_count = _ITERATIONS_PER_PASS * (len(passes) + 1)
        self.loads_per_result = len(passes) + 1 if output_formula else length // self.part_count
        self.extents = (row_count, length if output_formula else self.part_count)

    def emit(self, code: FunctionBuilder) -> Grid:
        lane_count, group_size = self._lane_count, code.default_group_size
        parts_per_group = group_size // lane_count
        part_length = ceil_divide(self.length, self._width * self.part_count) * self._width
        index = code.bind("index", GROUP_INDEX * parts_per_group + THREAD_INDEX // lane_count)
        lane = code.bind("lane", THREAD_INDEX % lane_count)
        row = code.bind("row", index // self.part_count)
        part = code.bind("part", index % self.part_count)
        is_active = index < EXTENT
        end = code.bind(
            "end", select(is_active, Opcode.MIN((part + 1) * part_length, self.length), 0)
        )
        start = code.bind("start", part * part_length + lane * self._width)
        thread = _ThreadRange(row, lane, start, end, is_active)
        results: list[Expression] = []
        for reduction_pass in self.passes:
            results.append(self._emit_pass(code, thread, reduction_pass, results))
        if self.output_formula:
            with self._loop_over_elements(code, thread) as elements:
                for k, mask, operands in elements:
                    with code.branch(mask):
                        code.call_epilogue(self.output_formula(*operands, *results), row, k)
        else:
            with code.branch(is_active, Opcode.EQUAL(lane, 0) if lane_count > 1 else None):
                code.call_epilogue(results[-1], row, part)
        total_parts = self.row_count * self.part_count
        return Grid(ceil_divide(total_parts, parts_per_group), group_size, total_parts)

    @contextmanager
    def _loop_over_elements(
        self, code: FunctionBuilder, thread: _ThreadRange
    ) -> Iterator[list[_Element]]:
        """Emit a loop over the thread's elements, and yield those of one iteration."""
        probe = code.create_variable("probe")
        row_invariants = {
            view: [code.bind("x", load(view, address, thread.is_active))] * self._width
            for view in self.inputs
            if not (address := self._compute_address(view, thread, probe)).depends_on(probe)
        }
        with code.loop("k", thread.end, thread.start, self._lane_count * self._width) as first:
            indices = [first + n for n in range(self._width)]
            masks = [None, *(k < thread.end if self._has_ragged_end else None for k in indices[1:])]
            loads = [
                row_invariants.get(view) or self._load_elements(code, view, thread, indices, masks)
                for view in self.inputs
            ]
            yield [
                _Element(k, masks[n], [values[n] for values in loads])
                for n, k in enumerate(indices)
            ]

    def _compute_address(self, view: View, thread: _ThreadRange, k: Expression) -> Expression:
        return compute_address(view, [(thread.row, self.row_count), (k, self.length)])

    def _load_elements(
        self,
        code: FunctionBuilder,
        view: View,
        thread: _ThreadRange,
        indices: list[Expression],
        masks: list[Expression | None],
    ) -> list[Expression]:
        has_whole_vectors = not self._has_ragged_end and is_multiple(view.shape[-1], VECTOR_WIDTH)
        if has_whole_vectors and view.is_vectorizable:
            address = self._compute_address(view, thread, indices[0]) // VECTOR_WIDTH
            vector = code.bind("x", load(view, address, lanes=VECTOR_WIDTH))
            return [vector.extract(lane) for lane in range(VECTOR_WIDTH)]
        return [
            code.bind("x", load(view, self._compute_address(view, thread, k), mask))
            for k, mask in zip(indices, masks, strict=True)
        ]

    def _emit_pass(
        self,
        code: FunctionBuilder,
        thread: _ThreadRange,
        reduction_pass: ReductionPass,
        earlier_results: list[Expression],
    ) -> Expression:
        combine, identity = create_combiner(reduction_pass.kind, self.dtype)
        result = code.declare("result", identity)
        with self._loop_over_elements(code, thread) as elements:
            terms = []
            for k, mask, operands in elements:
                index = [k] if reduction_pass.takes_index else []
                term = reduction_pass.term(*operands, *earlier_results, *index)
                terms.append(code.bind("term", select(mask, term, identity) if mask else term))
            term = reduce(lambda a, b: code.bind("term", combine(a, b)), terms)
            code.assign(result, combine(result, term))
        if self._lane_count > 1:
            partial = (
                code.local_arrays[0]
                if code.local_arrays
                else code.allocate_local_array("partial", self.dtype, code.default_group_size)
            )
            code.store(partial, THREAD_INDEX, result)
            for level in range(1, self._lane_count.bit_length()):
                distance = self._lane_count >> level
                code.synchronize()
                with code.branch(thread.lane < distance):
                    pair = (code.bind("x", partial.load(THREAD_INDEX + n)) for n in (0, distance))
                    code.store(partial, THREAD_INDEX, combine(*pair))
            code.synchronize()
            code.assign(result, partial.load(THREAD_INDEX - thread.lane))
            code.synchronize()
        return code.bind("reduced", reduction_pass.finalize(result))
