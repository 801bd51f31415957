"""Open models and the cache: eviction, deletion, size accounting and temporary weights."""

import gc
import os
import shutil
import sys
import tracemalloc

import numpy as np
import onnx
import pytest

import hal
from hal.artifacts import eviction, weight_collector
from hal.storage.record_store import RecordStore
from tests.fakes import CHAIN, FakePlugin, compute_chain, parse_model

pytestmark = pytest.mark.usefixtures("cache_dir")
X = np.float32([[1, -2, 3, -4]])
needs_flock = pytest.mark.skipif(sys.platform == "win32", reason="needs flock and fork")


@pytest.fixture
def model_path(tmp_path):
    onnx.save(parse_model(CHAIN), tmp_path / "model.onnx")
    return tmp_path / "model.onnx"


def count_artifact_directories():
    return sum(path.is_dir() for path in RecordStore().get_entry_path("artifacts").iterdir())


def write_large_artifact(graph, context):
    (context.folder / "padding").write_bytes(bytes(100_000))


@needs_flock
@pytest.mark.parametrize("is_cache_hit", [False, True])
@pytest.mark.parametrize("limit", [0, 1], ids=["clear", "eviction"])
def test_artifacts_are_pinned_until_close(model_path, register, is_cache_hit, limit):
    fake = register(FakePlugin())
    if is_cache_hit:
        hal.compile(model_path, backends="fake").close()
    with hal.compile(model_path, backends="fake") as compiled:
        eviction.prune_cache(RecordStore(), limit)
        compiled.profile(X, runs=1)
        assert (count_artifact_directories(), len(fake.graphs)) == (1, 1)
    eviction.prune_cache(RecordStore(), limit)
    assert count_artifact_directories() == 0


@needs_flock
def test_a_pinned_entry_over_the_limit_is_still_a_hit(model_path, register):
    fake = register(FakePlugin(on_compile=write_large_artifact))
    with hal.compile(model_path, backends="fake"):
        eviction.prune_cache(RecordStore(), 50_000)
    hal.compile(model_path, backends="fake").close()
    assert len(fake.graphs) == 1


@pytest.mark.parametrize("options", [{}, {"isolate": True}, {"backends": "static,cpu"}], ids=str)
def test_an_open_model_survives_deletion_of_the_cache(
    model_path, register, cache_dir, tmp_path, options
):
    static = register(FakePlugin("static", {"Neg"}, dynamic_shapes=False))
    with hal.compile(model_path, **{"backends": "cpu"} | options) as compiled:
        compiled.run(X)
        shutil.rmtree(cache_dir)
        assert compiled.profile(X, runs=1).nodes
        shutil.rmtree(cache_dir)
        batch = np.repeat(X, 2, 0)
        np.testing.assert_allclose(compiled.run(batch)["y"], compute_chain(batch), rtol=1e-6)
        compiled.save(tmp_path / "model.hal")
    compile_count = len(static.graphs)
    with hal.load_compiled(tmp_path / "model.hal", cache=False) as loaded:
        np.testing.assert_allclose(loaded.run(X)["y"], compute_chain(X), rtol=1e-6)
    assert len(static.graphs) == compile_count


@needs_flock
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_reopens_artifacts_after_a_clear(model_path, register):
    fake = register(FakePlugin())
    with hal.compile(model_path, backends="fake") as compiled:
        eviction.prune_cache(RecordStore(), 0)
        if (pid := os.fork()) == 0:
            exit_code = 1
            try:
                is_correct = np.allclose(compiled.run(X)["y"], compute_chain(X))
                exit_code = int(not is_correct or len(fake.graphs) != 1)
                compiled.close()
            finally:
                os._exit(exit_code)
        assert os.waitpid(pid, 0)[1] == 0
        eviction.prune_cache(RecordStore(), 0)
        assert count_artifact_directories() == 1


@pytest.mark.parametrize(("limit", "max_scan_count"), [(10**9, 1), (4_000_000, 8)])
def test_new_shapes_rarely_scan_the_cache(
    model_path, register, cache_dir, monkeypatch, limit, max_scan_count
):
    register(FakePlugin(on_compile=write_large_artifact, dynamic_shapes=False))
    monkeypatch.setenv("HAL_CACHE_LIMIT", str(limit))
    scans, prune = [], eviction.prune_cache
    monkeypatch.setattr(eviction, "prune_cache", lambda *arguments: scans.append(prune(*arguments)))
    with hal.compile(model_path, backends="fake") as compiled:
        for batch_size in range(1, 61):
            compiled.run(np.repeat(X, batch_size, 0))
            assert eviction.compute_disk_usage(cache_dir) <= limit
    assert 1 <= len(scans) <= max_scan_count


@pytest.mark.parametrize("content", [b"", b"1 x\n", b"\0\0", b"-\n"])
def test_a_damaged_usage_log_causes_a_scan(model_path, register, content):
    register(FakePlugin(on_compile=write_large_artifact))
    hal.compile(model_path, backends="fake").close()
    RecordStore().get_entry_path("usage").write_bytes(content)
    eviction.record_usage(RecordStore(), 1, limit=50_000)
    assert count_artifact_directories() == 0


@pytest.mark.parametrize("options", [{}, {"cache": False}, {"isolate": True}], ids=str)
def test_weights_are_freed_without_automatic_garbage_collection(tmp_path, monkeypatch, options):
    weights = np.ones((1024, 1024), np.float32)
    monkeypatch.setattr(weight_collector, "MIN_COLLECTED_BYTES", weights.nbytes)
    proto = parse_model(
        "g (float[1, 1024] x) => (float[1, 1024] y) { y = MatMul(x, w) }", w=weights
    )
    onnx.save(proto, tmp_path / "model.onnx", save_as_external_data=True)
    array_filter = [tracemalloc.DomainFilter(True, np.lib.tracemalloc_domain)]

    def assert_no_weights_remain():
        traces = tracemalloc.take_snapshot().filter_traces(array_filter).traces
        assert sum(trace.size for trace in traces) < weights.nbytes

    gc.disable()
    tracemalloc.start()
    try:
        with hal.compile(tmp_path / "model.onnx", backends="cpu", **options) as compiled:
            assert_no_weights_remain()
            compiled.save(tmp_path / "model.hal")
            assert_no_weights_remain()
        with hal.load_compiled(tmp_path / "model.hal", backends="cpu,reference", **options):
            assert_no_weights_remain()
    finally:
        tracemalloc.stop()
        gc.enable()
