"""Whole networks against cpu, and the conformance kit."""

import os

import pytest

import hal.conformance
from tests import networks, real_models

FIXED_TILING = "direct-4x4-8x8"  # fast to compile, and nothing is measured


@pytest.mark.parametrize(
    "build",
    [
        pytest.param(lambda: networks.build_vit(48, 24, depth=2), id="vit"),
        pytest.param(lambda: networks.build_unet(24, 4), id="unet", marks=pytest.mark.slow),
        pytest.param(lambda: networks.build_yolo(48, 4), id="yolo", marks=pytest.mark.slow),
    ],
)
def test_other_families(assert_matches_cpu, build):
    model = build()
    assert_matches_cpu(model, networks.create_inputs(model), 1e-4, tiling=FIXED_TILING)


@pytest.mark.download
@pytest.mark.parametrize("name", ["resnet18", "resnet50", "mobilenetv2", "minilm"])
def test_real_models(assert_matches_cpu, name):
    assert_matches_cpu(real_models.get_model_path(name), real_models.create_inputs(name), 1e-4)


@pytest.mark.slow
def test_conformance_on_a_second_driver(gpu, monkeypatch):
    """A small sample. tests/conformance runs a larger one on the default driver."""
    if "HAL_TEST_NEW_MESA" not in os.environ:
        pytest.skip("HAL_TEST_NEW_MESA does not name a second driver's ICD file")
    monkeypatch.setenv("VK_ICD_FILENAMES", os.environ["HAL_TEST_NEW_MESA"])
    hal.conformance.check("gpu", cases=["op", "quantized", "graph", "contract"], sample=2)
