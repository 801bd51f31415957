from types import SimpleNamespace

import pytest


@pytest.fixture(scope="module", autouse=True, params=[7, 8], ids=["7-bit", "8-bit"])
def default_weight_bits(request):
    """Run each test with the `weight_bits` default of a processor without VNNI, and with it."""
    details = {"int8": "saturates"} if request.param == 7 else {}
    backend = SimpleNamespace(device=SimpleNamespace(details=details))
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr("hal.tools.quantize.options.find_backend", lambda *names: backend)
        yield request.param
