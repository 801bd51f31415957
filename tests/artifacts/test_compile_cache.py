import errno
import os
import shutil
import stat
import subprocess
import sys
import time
from importlib.metadata import Distribution, EntryPoint

import numpy as np
import onnx
import pytest

import hal
from hal.artifacts import eviction
from hal.registry.loading import InstalledPlugin
from hal.storage.hashing import compute_source_digest
from hal.storage.record_store import RecordStore
from tests.fakes import CHAIN, DIGITS, FakePlugin, parse_model

pytestmark = pytest.mark.usefixtures("cache_dir")
SCALE = "g (float[N] x) => (float[N] y) { y = Mul(x, w) }"


@pytest.fixture
def path(tmp_path):
    onnx.save(parse_model(SCALE, w=np.float32([2])), tmp_path / "model.onnx")
    return tmp_path / "model.onnx"


@pytest.fixture
def fake(register):
    return register(FakePlugin())


def compile_and_run(path, **options):
    with hal.compile(path, **{"backends": "fake"} | options) as compiled:
        return compiled.run([1])["y"].item()


def list_files(directory):
    return sorted(file for file in directory.rglob("*") if file.is_file())


def test_a_copy_of_the_model_is_a_hit(path, fake, cache_dir):
    copy = shutil.copy(path, path.with_name("copy.onnx"))
    assert [compile_and_run(p) for p in (path, path, copy, path.read_bytes())] == [2] * 4
    assert len(fake.graphs) == 1
    assert stat.S_IMODE(cache_dir.stat().st_mode) == 0o700


@pytest.mark.parametrize(
    "options",
    [{"allow_fp16": True}, {"shapes": {"x": (1,)}}, {"threads": 1}, {"cache": False}],
    ids=str,
)
def test_options_are_in_the_key(path, fake, options):
    assert (compile_and_run(path), compile_and_run(path, **options), len(fake.graphs)) == (2, 2, 2)


def test_the_device_and_every_plugin_are_in_the_key(path, fake, register):
    compile_and_run(path)
    backend = hal.get_backend("fake")
    backend.device = backend.device.model_copy(update={"version": "2"})
    compile_and_run(path)
    register(FakePlugin("another"))
    compile_and_run(path)
    assert len(fake.graphs) == 3


def test_a_plugins_source_is_in_the_key(tmp_path):
    (tmp_path / "editable").mkdir()
    fingerprints = set()
    with pytest.MonkeyPatch.context() as patch:
        for source in ("x = 1", "x = 22"):
            (tmp_path / "editable" / "__init__.py").write_text(source)
            patch.syspath_prepend(tmp_path)
            compute_source_digest.cache_clear()
            fingerprints.add(InstalledPlugin(EntryPoint("e", "editable", "nnhal")).fingerprint)
    assert len(fingerprints) == 2


def test_external_weights_are_in_the_key_despite_an_unchanged_mtime(tmp_path):
    path, data = tmp_path / "model.onnx", tmp_path / "weights"
    graph = parse_model(
        "g (float[1] x) => (float[1] y) { y = ReduceMax(w) }", w=np.full(1 << 19, 2, np.float32)
    )
    onnx.save(graph, path, save_as_external_data=True, location=data.name)
    time.sleep(0.05)  # old enough for its hash to be memoized
    assert [compile_and_run(path, backends="cpu") for _ in range(3)] == [2] * 3
    old_status = data.stat()
    with data.open("r+b") as file:
        file.write(np.float32(5).tobytes())
    os.utime(data, ns=(old_status.st_atime_ns, old_status.st_mtime_ns))
    assert compile_and_run(path, backends="cpu") == 5


def test_in_memory_models_are_cached_only_if_compilation_is_slow(register, cache_dir, monkeypatch):
    fake = register(FakePlugin())
    for threshold, compile_count in ((3600, 2), (0, 3)):
        monkeypatch.setattr("hal.compilation.build_writer.MIN_CACHED_COMPILE_SECONDS", threshold)
        for _ in range(2):
            hal.compile(parse_model(CHAIN), backends="fake")
        assert (len(fake.graphs), bool(list_files(cache_dir))) == (compile_count, not threshold)


def test_the_cache_option_leaves_the_default_directory_untouched(path, fake, cache_dir, tmp_path):
    compile_and_run(hal.load(path), cache=False)
    compile_and_run(path, cache=tmp_path / "other")
    assert not cache_dir.exists()
    assert list_files(tmp_path / "other")


@pytest.mark.parametrize("backend", ["cpu", "fake"])
def test_any_damage_is_a_miss(tmp_path, fake, cache_dir, backend):
    rng, path = np.random.default_rng(0), tmp_path / "model.onnx"
    onnx.save(
        parse_model(
            "g (float[1] x) => (float[1] y) { a = Mul(x, w) y = ReduceSum(a) }",
            w=np.ones(999, np.float32),
        ),
        path,
    )
    for _ in range(40):
        assert compile_and_run(path, backends=backend) == 999
        newest = max(
            (cache_dir / "nnhal-1" / "artifacts").iterdir(), key=lambda p: p.stat().st_mtime_ns
        )
        damaged_file = rng.choice(
            list_files(newest) + list_files(cache_dir / "nnhal-1" / "records")
        )
        data = bytearray(damaged_file.read_bytes() or b" ")
        data[rng.integers(len(data))] ^= 1 << rng.integers(8)
        damaged_file.unlink()
        if rng.random() < 0.8:
            damaged_file.write_bytes(data[: rng.choice([0, len(data) // 2, len(data)])])


def test_a_full_disk_is_a_miss(path, register, cache_dir):
    def raise_no_space(graph, context):
        if context.folder.is_relative_to(cache_dir):
            raise OSError(errno.ENOSPC, "No space left on device")

    register(FakePlugin(on_compile=raise_no_space))
    assert compile_and_run(path) == 2
    assert not list_files(cache_dir / "nnhal-1" / "artifacts")


def test_an_unusable_or_world_writable_directory_is_a_miss(path, fake, cache_dir):
    assert compile_and_run(path, cache=path / "not a directory") == 2
    compile_and_run(path)
    (cache_dir / "nnhal-1").chmod(0o777)
    compile_and_run(path)
    assert len(fake.graphs) == 3


def test_the_size_limit_evicts_the_least_recently_used(tmp_path, register, cache_dir, monkeypatch):
    monkeypatch.setenv("HAL_CACHE_LIMIT", "250kB")
    fake = register(
        FakePlugin(on_compile=lambda _, c: (c.folder / "big").write_bytes(bytes(100_000)))
    )
    cache_dir.mkdir()
    (cache_dir / "mine.txt").write_text("not nnhal's")
    for weight in (1, 2, 1, 3, 1):
        onnx.save(parse_model(SCALE, w=np.float32([weight])), tmp_path / "model.onnx")
        assert compile_and_run(tmp_path / "model.onnx") == weight
        time.sleep(0.02)
    assert len(fake.graphs) == 3
    assert eviction.compute_disk_usage(cache_dir) < 250_000
    assert (cache_dir / "mine.txt").exists()


def test_pruning_skips_a_locked_directory_and_removes_an_orphaned_one():
    store = RecordStore()
    with eviction.create_cache_directory(store) as live_directory:
        orphan = live_directory.path.with_name("orphan")
        orphan.mkdir()
        orphan.with_suffix(".lock").touch()
        eviction.prune_cache(store, 1 << 30)
        assert not orphan.exists()
        eviction.prune_cache(store, 0)
        assert live_directory.path.exists()


def test_a_cached_plan_follows_the_offline_state(path, fake):
    backend = hal.get_backend("fake")
    for reason, expected in (("unplugged", ["cpu"]), (None, ["fake"]), ("unplugged", ["cpu"])):
        backend.offline_reason = reason
        assert hal.compile(path, backends="fake,cpu").plan.backends == expected


@pytest.mark.parametrize("is_custom", [False, True])
def test_a_warm_start_opens_one_plugin_and_imports_no_onnx(tmp_path, is_custom):
    code = f"""
import sys, numpy, hal
from hal.registry.discovery import list_plugins
model = hal.load({str(DIGITS)!r})
hal.compile(model, cache={str(tmp_path / "own") if is_custom else True!r}).run(numpy.zeros((1, 1, 8, 8)))
print([plugin.name for plugin in list_plugins() if plugin.is_open], "onnx" in sys.modules, "onnx_ir" in sys.modules)
"""
    cold, warm = (subprocess.check_output([sys.executable, "-c", code], text=True) for _ in "ab")
    assert (cold.endswith("True True\n"), warm) == (True, "['cpu'] False False\n")


def test_listing_backends_imports_no_onnx():
    code = "import sys, hal; hal.get_backends(); sys.exit('onnx' in sys.modules or 'onnx_ir' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_new_release_of_a_plugin_is_a_miss_even_with_the_same_source(tmp_path):
    (info := tmp_path / "acme-1.dist-info").mkdir()
    (info / "entry_points.txt").write_text("[nnhal]\nacme = json\n")
    fingerprints = set()
    for version in "1.0", "1.1", "1.0":
        (info / "METADATA").write_text(f"Name: acme\nVersion: {version}\n")
        fingerprints.add(InstalledPlugin(*Distribution.at(info).entry_points).fingerprint)
    assert len(fingerprints) == 2
