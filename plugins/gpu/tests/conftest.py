import dataclasses
import os

import numpy as np
import pytest

import hal
from hal.runtime.compiled_model import get_runner


@pytest.fixture(scope="session")
def gpu():
    """The first adapter's backend."""
    try:
        return hal.get_backend("gpu")
    except hal.OptionError as error:
        (pytest.fail if os.environ.get("HAL_REQUIRE_GPU") else pytest.skip)(str(error))


@pytest.fixture
def compile_on_gpu(gpu):
    """Compiles a model for the GPU alone. Unrecognized keywords are passed as hints."""

    def compile_model(model, allow_fp16=False, cache=False, **hints):
        options = {"allow_fp16": allow_fp16, "cache": cache, "hints": {"gpu": hints}}
        return hal.compile(model, backends=["gpu"], **options)

    return compile_model


@pytest.fixture
def assert_matches_cpu(compile_on_gpu):
    """Checks a model against cpu, within a fraction of each output's largest value."""

    def assert_match(model, inputs, tolerance=1e-5, **settings):
        expected = hal.compile(model, backends=["cpu"], cache=False).run(inputs)
        compiled = compile_on_gpu(model, **settings)
        for name, actual in compiled.run(inputs).items():
            assert actual.dtype == expected[name].dtype
            allowed = tolerance * np.abs(expected[name]).max()
            np.testing.assert_allclose(actual, expected[name], rtol=0, atol=allowed)
        return compiled

    return assert_match


@pytest.fixture
def override_target(gpu, monkeypatch):
    """Makes the compiler see an adapter with other limits or features."""
    gpu.open()
    return lambda **changes: monkeypatch.setattr(
        gpu, "target", dataclasses.replace(gpu.target, **changes)
    )


@pytest.fixture
def get_executor():
    """Returns the executor that a compiled model uses for some inputs."""
    return lambda compiled, *inputs: (
        get_runner(compiled).engine.get_program(inputs).stages[0].executor
    )


@pytest.fixture
def rng():
    return np.random.default_rng(0)
