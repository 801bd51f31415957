"""The compiled command stream: its addresses, dependencies and dump."""

import json
import threading

import numpy as np
import onnx
import pytest

import hal
from hal.runtime.compiled_model import get_runner
from hal_npu_sim.commands import STREAM_FILE, WEIGHTS_FILE, Stream
from hal_npu_sim.machine import Machine
from plugins.npu_sim.tests.qdq import run_unoptimized

SRAM_SIZES_KIB = [2, 3, 8, 24, 512]


def get_artifact_directory(compiled):
    (build,) = get_runner(compiled).engine.restore_builds()
    return build.directory.path / "0"


def compute_eager_order(commands, dma_first):
    """Return a valid command order in which one queue runs as far ahead as it can."""
    queues = [
        [i for i, command in enumerate(commands) if (command.operation.kind == "dma") == is_dma]
        for is_dma in (dma_first, not dma_first)
    ]
    completed = {-1: None}
    while any(queues):
        queue = next(queue for queue in queues if queue and commands[queue[0]].waits in completed)
        completed[queue.pop(0)] = None
    return list(completed)[1:]


def test_a_network_matches_unoptimized_onnx_runtime(compile_network, network, image):
    results = compile_network().run(image)
    y, features = run_unoptimized(onnx.load(network), {"x": image})
    np.testing.assert_allclose(results["y"], y, atol=0.02)
    np.testing.assert_allclose(results["features"], features, atol=np.ptp(features) * 0.02)


@pytest.mark.parametrize("sram_kib", SRAM_SIZES_KIB)
def test_results_are_independent_of_sram_size_and_queue_interleaving(
    compile_network, image, sram_kib
):
    expected = list(compile_network().run(image).values())
    with compile_network(sram_kib=sram_kib) as compiled:
        np.testing.assert_equal(list(compiled.run(image).values()), expected)
        stream = Stream.load(get_artifact_directory(compiled))
        weights = np.fromfile(get_artifact_directory(compiled) / WEIGHTS_FILE, np.uint8)
    orders = [compute_eager_order(stream.commands, dma_first) for dma_first in (True, False)]
    assert orders[0] != orders[1]
    for order in orders:
        shuffled = stream.model_copy(update={"commands": [stream.commands[i] for i in order]})
        np.testing.assert_equal(
            Machine(shuffled, weights).run([image], threading.Event()), expected
        )


def test_addresses_are_reused(compile_network):
    with compile_network() as compiled:
        blocks = Stream.load(get_artifact_directory(compiled)).allocations
    assert max(b.address + b.size for b in blocks) < 0.8 * sum(b.size for b in blocks)


@pytest.mark.parametrize(("field", "value"), [(1, 1 << 30), (3, [1, 999, 1, 1]), (0, "dram")])
def test_a_corrupt_stream_is_rejected_before_it_runs(compile_network, field, value):
    with compile_network() as compiled:
        content = json.loads((get_artifact_directory(compiled) / STREAM_FILE).read_text())
        weights = np.fromfile(get_artifact_directory(compiled) / WEIGHTS_FILE, np.uint8)
    matrix = next(c for c in content["commands"] if c["operation"]["kind"] == "matrix")
    matrix["write"][field] = value
    with pytest.raises(ValueError):
        Machine(Stream.model_validate(content), weights)


def test_the_dump_is_written_on_a_cache_hit_too(compile_network, tmp_path):
    dump_path = tmp_path / "streams" / "partition-0.txt"
    for _ in range(2):
        compile_network(dump=dump_path.parent)
        text = dump_path.read_text()
        dump_path.unlink()
        for word in "DMA", "MATRIX", "DEPTHWISE", "POOL", "ELEMENTWISE", "layer 'stem'", "sram@0x":
            assert word in text


def test_a_dump_that_cannot_be_written_is_an_error(compile_network, network):
    with pytest.raises(hal.OptionError, match="cannot dump"):
        compile_network(dump=network)
