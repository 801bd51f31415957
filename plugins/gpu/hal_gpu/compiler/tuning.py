"""Chooses the tilings of each product, from short, cached measurements on the adapter."""

from __future__ import annotations

import math
import time
from collections.abc import Iterable
from itertools import pairwise

import numpy as np

from hal.codegen.builder import Builder
from hal.codegen.expressions import FLOAT
from hal.codegen.kernels.matmul import Matmul
from hal.codegen.kernels.window import Window
from hal.codegen.symbolic import estimate_size, is_static
from hal.codegen.views import View
from hal.plugin import Size, TuningStore, min_size
from hal_gpu.compiler.assembly import TilingChoice, assemble_program
from hal_gpu.compiler.legalization import create_codegen_target
from hal_gpu.runtime.gpu import Gpu, Readback
from hal_gpu.runtime.loaded import LoadedProgram
from hal_gpu.tilings import TILINGS, Tiling

Shape = tuple[int, int, int]
"""The rows, depth and columns of a product."""

_ONE_ROW_PROBE = (1, 1024, 1024)
_PROBE_ROW_COUNTS = (56, 224, 1792, 14336)
"""The other products that are measured. They differ in how much of a GPU they can fill."""
_PROBE_DEPTH = _PROBE_COLUMN_COUNT = 256
_MIN_TUNED_MULTIPLICATIONS = 1 << 20
"""A smaller product is not worth a measurement, and takes the tiling that pads least."""
_ROW_RANGES = {0: 1, 8: 32, 33: 224, 1024: 3584}
"""For a dynamic row count: the start of each range, and the row count that represents it."""
_BURST_SECONDS = 0.004
_BURST_COUNT = 3
_MAX_REPEATS = 256


def choose_tilings(matmul: Matmul, gpu: Gpu, store: TuningStore) -> list[TilingChoice]:
    """Return one tiling, or for a dynamic row count the best for each range of row counts."""
    row_count = matmul.row_count
    if isinstance(row_count, int):
        return [TilingChoice(_choose_tiling(matmul, row_count, gpu, store))]
    ranges = list(_ROW_RANGES.items())
    if not is_static(*matmul.window.output_shape):  # an image has many pixels
        ranges = ranges[-2:]
    conditions: list[Size] = [1, *(min_size(row_count // start, 1) for start, _ in ranges[1:]), 0]
    selectors: dict[Tiling, Size] = {}
    for (_, typical_rows), (has_started, has_ended) in zip(
        ranges, pairwise(conditions), strict=True
    ):
        tiling = _choose_tiling(matmul, typical_rows, gpu, store)
        selectors[tiling] = selectors.get(tiling, 0) + has_started - has_ended
    return [TilingChoice(*item) for item in selectors.items()]


def _choose_tiling(matmul: Matmul, row_count: int, gpu: Gpu, store: TuningStore) -> Tiling:
    """Return the tiling whose measured speed, with the padding that it needs here, is the best."""
    depth, column_count, group_count = map(
        estimate_size, (matmul.depth, matmul.column_count, matmul.group_count)
    )
    shape, target = (row_count, depth, column_count), gpu.target
    candidates = [tiling for tiling in TILINGS.values() if tiling.is_candidate(target)]
    choices = [t for t in candidates if t.is_within_limits(target, matmul.dtype.itemsize)]
    if group_count * matmul.window.tap_count * math.prod(shape) < _MIN_TUNED_MULTIPLICATIONS:
        return min(choices, key=lambda tiling: _count_padded_work(tiling, shape))
    probe = _choose_probe(row_count, group_count * row_count * column_count, target.software)
    name = "x".join(map(str, probe))
    if name not in gpu.timings:
        gpu.timings[name] = store.get(name) or measure_tilings(gpu, candidates, probe)
    if not store.get(name):
        store.set(name, gpu.timings[name])
    seconds = gpu.timings[name]
    return min(
        choices,
        key=lambda t: seconds[t.name] * _count_padded_work(t, shape) / _count_padded_work(t, probe),
    )


def _choose_probe(row_count: int, result_count: int, is_software: bool) -> Shape:
    """Return the measured product with about as many results. Any of them saturates a CPU."""
    if row_count < 8:
        return _ONE_ROW_PROBE
    row_counts = _PROBE_ROW_COUNTS[1:2] if is_software else _PROBE_ROW_COUNTS
    rows = min(row_counts, key=lambda n: abs(math.log(n * _PROBE_COLUMN_COUNT / result_count)))
    return rows, _PROBE_DEPTH, _PROBE_COLUMN_COUNT


def _count_padded_work(tiling: Tiling, shape: Shape) -> int:
    height, width = tiling.block
    width = min(width, math.ceil(max(shape[2], 1) / (4 * tiling.threads_n)) * 4 * tiling.threads_n)
    steps = height, 4 * tiling.split_k, width
    return math.prod(math.ceil(n / step) * step for n, step in zip(shape, steps, strict=True))


def measure_tilings(gpu: Gpu, tilings: Iterable[Tiling], shape: Shape) -> dict[str, float]:
    """Return the seconds of each tiling that the adapter can run. The runs are interleaved."""
    with gpu:
        programs = {
            tiling.name: _load_probe(gpu, tiling, *shape)
            for tiling in tilings
            if tiling.is_within_limits(gpu.target)
        }
        repeats = {name: _choose_repeat_count(program) for name, program in programs.items()}
        bursts = [
            {name: _time_program(program, repeats[name]) for name, program in programs.items()}
            for _ in range(_BURST_COUNT)
        ]
    return {name: min(burst[name] for burst in bursts) / repeats[name] for name in programs}


def _choose_repeat_count(program: LoadedProgram) -> int:
    """On a real GPU, the submit takes many times as long as one product."""
    _time_program(program, 1)  # the driver compiles it now
    repeat_count = 1
    while repeat_count < _MAX_REPEATS and _time_program(program, repeat_count) < _BURST_SECONDS:
        repeat_count *= 2
    return repeat_count


def _load_probe(gpu: Gpu, tiling: Tiling, rows: int, depth: int, columns: int) -> LoadedProgram:
    target = create_codegen_target(gpu.target)
    builder = Builder(target)
    builder.node_name = "a measurement"
    left, right = builder.allocate(FLOAT, (rows, depth)), np.ones((depth, columns), FLOAT)
    matmul = Matmul(left, View.from_array(right), Window(), target.weight_panel_width)
    result = builder.compute(matmul, FLOAT, (rows, columns))
    tilings = {matmul: [TilingChoice(tiling)]}
    return LoadedProgram(gpu, *assemble_program(builder, target, [left], [result], tilings))


def _time_program(program: LoadedProgram, repeat_count: int) -> float:
    encoder = program.gpu.device.create_command_encoder()
    for _ in range(repeat_count):
        encoder = program.encode(encoder)
    readback = Readback(program.gpu, [(program.buffers[0], FLOAT, ())])
    start_time = time.perf_counter()
    readback.submit(encoder)
    return time.perf_counter() - start_time
