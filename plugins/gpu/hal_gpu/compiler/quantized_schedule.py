"""Schedules a matrix product whose weights are dequantized in registers."""

from __future__ import annotations

from hal.codegen.expressions import VECTOR_WIDTH, Expression, Opcode, to_expression
from hal.codegen.kernels.matmul import Matmul, QuantizedMatmul
from hal.codegen.statements import FunctionBuilder, Grid
from hal_gpu.compiler.matmul_schedule import MatmulSchedule
from hal_gpu.tilings import Tiling


def schedule_quantized_matmul(matmul: Matmul, tiling: Tiling, code: FunctionBuilder) -> Grid:
    """Emit the body of a `QuantizedMatmul`, and return its grid."""
    return _QuantizedMatmulSchedule(matmul, tiling, code).emit()


class _QuantizedMatmulSchedule(MatmulSchedule):
    """Each step reads one word of each column. Nothing is staged in workgroup memory."""

    _matmul: QuantizedMatmul

    def _emit_staged_loop(self) -> None:
        self._emit_direct_loop()

    def _emit_direct_loop(self) -> None:
        code, tiling, weights = self._code, self._tiling, self._matmul.weights
        taps = [
            self._locate_tap(self._locate_row(self._row + i * tiling.threads_m), to_expression(0))
            for i in range(tiling.rows)
        ]
        last_column = (weights.column_count - 1) // VECTOR_WIDTH * VECTOR_WIDTH
        columns = [
            code.bind("column", Opcode.MIN(self._column + offset * tiling.threads_n, last_column))
            for offset in range(0, len(self._sums[0]) * VECTOR_WIDTH, VECTOR_WIDTH)
        ]

        def emit_step(k: Expression, count: int) -> None:
            """Accumulate `count` levels from depth `k` on, which are all in one word."""
            word = code.bind("word", k // weights.levels_per_word)
            first = k % weights.levels_per_word if step < weights.levels_per_word else 0
            block = code.bind("block", word // weights.words_per_block)
            operands = [
                (
                    code.bind("scales", weights.load_scales(column, block)),
                    code.bind("zeros", weights.load_zero_points(code, column, block)),
                    code.bind("words", weights.load_words(column, word)),
                )
                for column in columns
            ]
            for offset in range(0, count, VECTOR_WIDTH):
                indices = range(offset, min(offset + VECTOR_WIDTH, count))
                lefts = [self._load_left(tap, k + offset, [None] * len(indices)) for tap in taps]
                for j, (scales, zeros, words) in enumerate(operands):
                    levels = (weights.extract_levels(words, first + index) for index in indices)
                    rights = [code.bind("b", (x - zeros) * scales) for x in levels]
                    self._accumulate(j, lefts, rights)

        # One row is bound by its loads. With more rows, a longer step is slower on lavapipe.
        step = weights.levels_per_word if tiling.rows == 1 else VECTOR_WIDTH
        end = weights.depth // step * step
        with code.loop("k", end, self._layer * step, tiling.split_k * step) as k:
            emit_step(k, step)
        if end < weights.depth:
            with code.branch(Opcode.EQUAL(self._layer, 0) if tiling.split_k > 1 else None):
                emit_step(to_expression(end), weights.depth - end)
