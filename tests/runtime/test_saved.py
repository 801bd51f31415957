import tracemalloc
import warnings
import zipfile

import numpy as np
import pytest
import xxhash

import hal
from hal.runtime.compiled_model import get_runner
from tests.fakes import CHAIN, DIGITS, ROOT, FakePlugin, compute_chain, parse_model

pytestmark = pytest.mark.usefixtures("cache_dir")
X = np.float32([[1, -2, 3, -4]])


@pytest.fixture
def saved(tmp_path, register):
    fake = register(FakePlugin(supported_ops={"Relu", "Exp"}))
    hal.compile(parse_model(CHAIN), backends="fake,cpu", cache=False).save(tmp_path / "model.hal")
    fake.graphs.clear()
    return tmp_path / "model.hal", fake


def run_and_get_backends(compiled):
    np.testing.assert_allclose(compiled.run(X)["y"], compute_chain(X), rtol=1e-6)
    return compiled.plan.backends


def update_checksum(data):
    return data[:-32] + xxhash.xxh3_128_hexdigest(data[:-32]).encode()


def rewrite_members(path, transform):
    with zipfile.ZipFile(path) as archive:
        members = transform({name: archive.read(name) for name in archive.namelist()})
    with zipfile.ZipFile(path, "w") as archive:
        archive.comment = bytes(32)
        for name, data in members.items():
            archive.writestr(name, data)
    path.write_bytes(update_checksum(path.read_bytes()))


@pytest.mark.filterwarnings("error")
def test_loading_compiles_nothing_and_can_be_saved_again(saved):
    path, fake = saved
    hal.load_compiled(path, cache=False).save(path)
    assert (
        run_and_get_backends(hal.load_compiled(path)),
        run_and_get_backends(hal.load_compiled(path)),
    ) == (["fake", "cpu"],) * 2
    assert not fake.graphs


def test_another_driver_or_release_compiles_again_and_warns(saved, monkeypatch):
    path, fake = saved
    with (
        monkeypatch.context() as patch,
        pytest.warns(hal.HalWarning, match=f"from release {hal.__version__}"),
    ):
        patch.setattr("hal.artifacts.archive.__version__", "9.0")
        run_and_get_backends(hal.load_compiled(path, cache=False))
    backend = hal.get_backend("fake")
    backend.device = backend.device.model_copy(update={"version": "2"})
    with pytest.warns(hal.HalWarning, match="another device or driver"):
        assert run_and_get_backends(hal.load_compiled(path)) == ["fake", "cpu"]
    assert len(fake.graphs) == 4


def test_options_replace_the_saved_ones(saved):
    assert run_and_get_backends(hal.load_compiled(saved[0], backends="reference")) == ["reference"]


def test_each_shape_of_a_static_backend_is_saved(tmp_path, register):
    fake = register(FakePlugin(dynamic_shapes=False))
    compiled = hal.compile(parse_model(CHAIN), backends="fake", cache=False)
    run_and_get_backends(compiled)
    compiled.save(tmp_path / "model.hal")
    loaded = hal.load_compiled(tmp_path / "model.hal")
    assert (run_and_get_backends(loaded), len(fake.graphs)) == (["fake"], 1)
    assert (loaded.run(np.zeros((3, 4)))["y"].shape, len(fake.graphs)) == ((3, 4), 2)


def test_damage_raises_with_the_cause(saved):
    path, _ = saved
    data = path.read_bytes()
    for content, cause in [
        (data[:-200], "cut off"),
        (data[:300] + b"?" + data[301:], "checksum is wrong"),
        (b"", "empty"),
        (DIGITS.read_bytes(), r"Use hal\.load"),
    ]:
        path.write_bytes(content)
        with pytest.raises(hal.ModelError, match=cause):
            hal.load_compiled(path)
    with pytest.raises(hal.ModelError, match="load_compiled"):
        hal.load(data)


@pytest.mark.parametrize(
    ("member", "cause"),
    [("nnhal-format", "format version 2"), ("builds/0/../../out", "unsafe path")],
)
def test_a_newer_format_and_an_unsafe_path_are_rejected(saved, member, cause):
    rewrite_members(saved[0], lambda members: members | {member: b"2"})
    with pytest.raises(hal.ModelError, match=cause):
        hal.load_compiled(saved[0])


@pytest.mark.timeout(120)
@pytest.mark.parametrize("mutates_member", [False, True])
def test_mutated_files_with_a_valid_checksum_raise_only_hal_errors(saved, mutates_member):
    path, rng, error_count = saved[0], np.random.default_rng(0), 0
    data = path.read_bytes()

    def mutate_byte(content):
        index = rng.integers(len(content))
        return content[:index] + bytes([rng.choice([*b"019az\xff\x00"])]) + content[index + 1 :]

    def mutate_member(members):
        name = rng.choice(["header.json", "builds/0.json", "model/graph.onnx"])
        return members | {name: mutate_byte(members[name])}

    tracemalloc.start()
    try:
        for _ in range(100):
            path.write_bytes(data if mutates_member else update_checksum(mutate_byte(data)))
            if mutates_member:
                rewrite_members(path, mutate_member)
            try:
                with (
                    warnings.catch_warnings(action="ignore"),
                    hal.load_compiled(path, cache=False) as compiled,
                ):
                    compiled.run(X)
            except hal.HalError:
                error_count += 1
        assert tracemalloc.get_traced_memory()[1] < 50 << 20
    finally:
        tracemalloc.stop()
    assert error_count > 10


@pytest.mark.filterwarnings("ignore:.*compiled again")
def test_the_released_format_1_file_loads():
    compiled = hal.load_compiled(ROOT / "tests" / "runtime" / "digits-format1.hal")
    predictions = compiled.run(np.load(DIGITS.with_name("digits.npy")))["probabilities"].argmax(1)
    assert (predictions == np.load(DIGITS.with_name("digits_answers.npy"))).mean() > 0.9


@pytest.mark.filterwarnings("ignore:.*do not fit")
def test_a_missing_plugin_falls_back_to_the_remaining_backends(tmp_path):
    with hal.register(FakePlugin()):
        options = {"exclude": {"fake": ["Abs"]}}
        hal.compile(parse_model(CHAIN), backends="fake,cpu", **options).save(tmp_path / "both.hal")
        hal.compile(parse_model(CHAIN), backends="fake", **options).save(tmp_path / "only.hal")
    with pytest.warns(hal.HalWarning, match="lacks fake"):
        assert run_and_get_backends(hal.load_compiled(tmp_path / "both.hal")) == ["cpu"]
    with pytest.raises(hal.UnsupportedError, match="only on fake"):
        hal.load_compiled(tmp_path / "only.hal")
    with pytest.warns(hal.HalWarning, match="lacks fake"):
        assert run_and_get_backends(hal.load_compiled(tmp_path / "only.hal", backends="cpu")) == [
            "cpu"
        ]


def test_hal_backends_applies_to_a_file_without_saved_backends(tmp_path, monkeypatch):
    hal.compile(parse_model(CHAIN)).save(tmp_path / "model.hal")
    monkeypatch.setenv("HAL_BACKENDS", "reference")
    assert run_and_get_backends(hal.load_compiled(tmp_path / "model.hal")) == ["reference"]


def test_invalid_paths_raise_specific_errors(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"model\.hal"):
        hal.compile(parse_model(CHAIN)).save(tmp_path / "missing" / "model.hal")
    for load in (hal.load, hal.load_compiled):
        for path in (None, "a\0b", "~no-such-user/model"):
            with pytest.raises(hal.ModelError):
                load(path)
        with pytest.raises(hal.OptionError, match="cache"):
            load(DIGITS, cache=None)


@pytest.mark.filterwarnings("error")
def test_weights_shared_between_builds_are_saved_once(tmp_path, register):
    weights = np.random.default_rng(0).bytes(100_000)

    def write_weights(graph, context):
        (context.folder / "weights").write_bytes(weights)

    fake = register(FakePlugin(dynamic_shapes=False, on_compile=write_weights))
    compiled = hal.compile(parse_model(CHAIN), backends="fake", cache=False)
    for row_count in 1, 2, 3:
        compiled.run(X.repeat(row_count, 0))
    compiled.save(tmp_path / "model.hal")
    assert (tmp_path / "model.hal").stat().st_size < 1.5 * len(weights)
    deployed = hal.load_compiled(tmp_path / "model.hal", cache=False)
    for row_count in 1, 2, 3:
        deployed.run(X.repeat(row_count, 0))
    directories = [build.directory.path for build in get_runner(deployed).engine.restore_builds()]
    assert [(directory / "0" / "weights").read_bytes() for directory in directories] == [
        weights
    ] * 3
    assert len(fake.graphs) == 3
