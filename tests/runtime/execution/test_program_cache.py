import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import hal
from hal.runtime.execution.program_cache import MAX_CACHED_SHAPES, ProgramCache
from tests.fakes import CHAIN, FakePlugin, compute_chain, parse_model

TIMEOUT_SECONDS = 60


def test_the_least_recently_used_value_is_evicted_and_closed():
    closed_values = []
    cache = ProgramCache(closed_values.append)
    for key in (*range(MAX_CACHED_SHAPES), 0, MAX_CACHED_SHAPES):
        assert cache.get_or_create(key, str) == str(key)
    assert (closed_values, cache.get(1), cache.get(0)) == (["1"], None, "0")


def test_a_new_shape_compiles_once_and_does_not_block_cached_shapes(register):
    is_compiling, may_finish = threading.Event(), threading.Event()

    def block_compiler(graph, context):
        is_compiling.set()
        assert may_finish.wait(2 * TIMEOUT_SECONDS)

    fake = register(FakePlugin(dynamic_shapes=False))
    cached_input, new_input = np.ones((1, 4), np.float32), np.ones((2, 4), np.float32)
    with (
        hal.compile(parse_model(CHAIN), backends="fake", cache=False) as compiled,
        ThreadPoolExecutor(5) as pool,
    ):
        compiled.run(cached_input)
        fake.on_compile = block_compiler
        futures = [pool.submit(compiled.run, new_input) for _ in range(4)]
        try:
            assert is_compiling.wait(TIMEOUT_SECONDS)
            outputs = pool.submit(compiled.run, cached_input).result(TIMEOUT_SECONDS)
            assert not any(future.done() for future in futures)
        finally:
            may_finish.set()
        np.testing.assert_allclose(outputs["y"], compute_chain(cached_input), rtol=1e-6)
        for future in futures:
            np.testing.assert_allclose(future.result()["y"], compute_chain(new_input), rtol=1e-6)
    assert len(fake.graphs) == 2


def test_concurrent_runs_survive_eviction(register):
    fake = register(FakePlugin(dynamic_shapes=False))
    row_counts = np.random.default_rng(0).integers(1, MAX_CACHED_SHAPES + 4, 100)
    inputs = [np.full((count, 4), -count / 10, np.float32) for count in row_counts]
    with (
        hal.compile(parse_model(CHAIN), backends="fake") as compiled,
        ThreadPoolExecutor(6) as pool,
    ):
        for x, outputs in zip(inputs, pool.map(compiled.run, inputs), strict=True):
            np.testing.assert_allclose(outputs["y"], compute_chain(x), rtol=1e-6)
        assert fake.executor_count == MAX_CACHED_SHAPES
    assert fake.executor_count == 0
