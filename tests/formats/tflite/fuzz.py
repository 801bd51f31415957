"""Loads mutated models under memory and CPU time limits. Arguments: SEED COUNT [FILE...].

Any failure other than `ModelError` ends the process. The last output line identifies the mutation.
"""

import resource
import signal
import sys
from pathlib import Path

import numpy as np
import psutil

import hal
from tests.formats.tflite.cases import CASES
from tests.formats.tflite.graphs import GRAPH_BUILDERS, build_custom_operator

MAX_MEMORY_BYTES = 200 << 20
MAX_CPU_SECONDS = 3
BOUNDARY_WORDS = np.array(
    [0, 1, 2, 3, 7, 255, 1 << 16, 1 << 24, (1 << 31) - 1, -(1 << 31), -1, -2], "<i4"
)


def mutate_bytes(content, rng):
    data = np.frombuffer(content, np.uint8).copy()
    words = data[: data.size // 4 * 4].view("<i4")
    # Small words are sizes, indices and offsets. Other words are mostly weights.
    structural_indices = np.flatnonzero(np.abs(words.astype(np.int64)) < 4096)
    for index in rng.choice(structural_indices, rng.integers(1, 4)):
        match rng.integers(4):
            case 0:
                data[rng.integers(8, data.size)] ^= 1 << rng.integers(8)
            case 1:
                words[index : index + 1] += rng.choice([-4, -1, 1, 4])
            case _:
                words[index] = rng.choice(BOUNDARY_WORDS)
    return data.tobytes()


def main(seed, count, *paths):
    rng = np.random.default_rng(int(seed))
    models = [build().content for build in GRAPH_BUILDERS] + [
        Path(path).read_bytes() for path in paths
    ]
    models.append(build_custom_operator(CASES[-1].net.graph.operators[0].customOptions).content)
    hal.load(models[0], cache=False)
    limit = psutil.Process().memory_info().vms + MAX_MEMORY_BYTES
    resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
    error_count = 0
    for iteration in range(int(count)):
        content = (
            rng.choice(CASES).net.content if iteration % 2 else models[rng.integers(len(models))]
        )
        content = mutate_bytes(content, rng)
        print(f"seed {seed}, iteration {iteration}", flush=True)
        signal.setitimer(signal.ITIMER_PROF, MAX_CPU_SECONDS)  # SIGPROF kills the process.
        try:
            hal.load(content, cache=False)
        except hal.ModelError:
            error_count += 1
    signal.setitimer(signal.ITIMER_PROF, 0)
    print(error_count)


if __name__ == "__main__":
    main(*sys.argv[1:])
