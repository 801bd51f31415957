import numpy as np
import pytest

import hal
from hal.compilation.offline import compile_to_file
from tests.fakes import CHAIN, FakePlugin, compute_chain, parse_model

pytestmark = pytest.mark.usefixtures("cache_dir")
X = np.float32([[1, -2, 3, -4]])


def test_an_offline_device_compiles(tmp_path, register):
    fake, path = register(FakePlugin()), tmp_path / "model.hal"
    hal.get_backend("fake").offline_reason = "this is the build machine"
    compile_to_file(hal.load(parse_model(CHAIN)), hal.Options(backends=["fake"]), path)
    with pytest.raises(hal.UnsupportedError, match="build machine"), pytest.warns(hal.HalWarning):
        hal.load_compiled(path)
    hal.get_backend("fake").offline_reason = None
    with hal.load_compiled(path) as compiled:
        np.testing.assert_allclose(compiled.run(X)["y"], compute_chain(X), rtol=1e-6)
        assert (compiled.plan.backends, len(fake.graphs)) == (["fake"], 1)


def test_a_compile_failure_falls_back_with_a_warning(tmp_path, register):
    register(FakePlugin(on_compile=lambda *_: 1 / 0))
    model, options = hal.load(parse_model(CHAIN)), hal.Options(backends=["fake", "cpu"])
    with pytest.warns(hal.HalWarning, match="'fake' failed to compile"):
        assert compile_to_file(model, options, tmp_path / "model.hal").backends == ["cpu"]


def test_a_static_backend_needs_the_shapes_option(tmp_path, register):
    register(FakePlugin(dynamic_shapes=False))
    model, options = hal.load(parse_model(CHAIN)), hal.Options(backends=["fake"])
    with pytest.raises(hal.OptionError, match=r"set the shape of x \(float32\[N, 4\]\)"):
        compile_to_file(model, options, tmp_path / "model.hal")
