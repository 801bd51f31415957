import numpy as np
import pytest

import hal
from hal.compilation.compiler import compile_request
from hal.compilation.request import BenchmarkRequired, CompileRequest
from hal.planning.plan import StaticShapesRequired
from tests.fakes import CHAIN, FakePlugin, compute_chain, parse_model

X = np.float32([[1, -2, 3, -4]])


def compile_without_loading(**options):
    request = CompileRequest.create(
        hal.load(parse_model(CHAIN)), hal.Options(cache=False, **options)
    )
    return compile_request(request, load=lambda build: build)


def test_compiling_returns_a_manifest_and_a_directory_and_creates_no_executor(register):
    fake = register(FakePlugin())
    build = compile_without_loading(backends=["fake"])
    assert build.manifest.plan.backends == ["fake"]
    assert (list(build.directory.list_files()), fake.executor_count) == (["0/model"], 0)


def test_expected_outcomes_are_results(register):
    register(FakePlugin(dynamic_shapes=False))
    assert isinstance(compile_without_loading(backends=["fake"]), StaticShapesRequired)
    result = compile_without_loading()
    assert (type(result), result.baseline.names[0]) == (BenchmarkRequired, "cpu")


def test_a_load_failure_falls_back_to_the_next_listed_backend(register, monkeypatch):
    register(FakePlugin())
    monkeypatch.setattr("tests.fakes._Executor.__init__", lambda *_: 1 / 0)
    with pytest.warns(hal.HalWarning, match="'fake' failed to load"):
        assert hal.compile(parse_model(CHAIN), backends="fake,cpu").plan.backends == ["cpu"]


def test_a_compile_failure_falls_back_to_the_next_listed_backend(register):
    register(FakePlugin(on_compile=lambda *_: {}["register"]))
    with pytest.warns(hal.HalWarning, match="failed to compile"):
        compiled = hal.compile(parse_model(CHAIN), backends="fake,cpu")
    assert "KeyError: 'register'" in compiled.plan.declined[0].reason
    assert (compiled.plan.declined[0].backend, compiled.plan.declined[0].nodes[0]) == (
        "fake",
        "relu",
    )
    np.testing.assert_allclose(compiled.run(X)["y"], compute_chain(X), rtol=1e-6)
    with pytest.raises(hal.BackendError, match="'fake' failed to compile"):
        hal.compile(parse_model(CHAIN), backends="fake")


def test_reference_is_a_last_resort_that_warns_once():
    with pytest.warns(hal.HalWarning, match="slow reference.*neg") as caught:
        compiled = hal.compile(parse_model(CHAIN), exclude={"cpu": ["Neg"]})
        compiled.run(X)
    assert len(caught) == 1
