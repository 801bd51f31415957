"""Models from `hal.quantize` on cpu, compared with ONNX Runtime's float and quantized models.

Half of the inputs calibrate, and the errors are measured on the other half. The ResNets read the
photos in $HAL_TEST_DATA/images, or else noise. MiniLM reads the text of this project's license.
"""

import json
import logging
import os
import re
import tempfile
import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import onnx
import onnx.version_converter
import onnxruntime as ort
from onnxruntime import quantization

import hal
from benchmarks.timing import measure_interleaved
from hal.tools.images import ImageOptions, read_image
from tests import real_models

Feed = dict[str, Any]


def create_text_inputs(length: int = 128) -> list[Feed]:
    """Return MiniLM's inputs for passages of English, omitting words of several tokens."""
    tokenizer = real_models.download_file("Xenova/all-MiniLM-L6-v2", "tokenizer.json")
    vocabulary = json.loads(tokenizer.read_bytes())["model"]["vocab"]
    text = Path(__file__).parents[1].joinpath("LICENSE").read_text(encoding="utf-8").lower()
    tokens = [vocabulary[word] for word in re.findall(r"\w+|\S", text) if word in vocabulary]
    token_ids = np.resize(tokens, (len(tokens) // (length - 2), 1, length - 2))
    return [
        {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": ids * 0}
        for ids in np.pad(token_ids, [(0, 0), (0, 0), (1, 1)], constant_values=(101, 102))
    ]


def create_image_inputs(model: hal.Model) -> list[Feed]:
    """Return a ResNet's inputs."""
    if not os.environ.get("HAL_TEST_DATA"):
        return [{"image": x[None]} for x in real_models.create_inputs("resnet", batch=6)["image"]]
    options = ImageOptions(mean=real_models.IMAGENET_MEAN, std=real_models.IMAGENET_STD)
    files = sorted(Path(os.environ["HAL_TEST_DATA"], "images").iterdir())
    return [{"image": read_image(f, model.inputs[0], options)} for f in files if f.suffix != ".txt"]


def quantize_with_hal(path: Path, output: Path, feeds: list[Feed]) -> None:
    """Run `hal.quantize` with its defaults."""
    hal.quantize(path, feeds).save(output)


def quantize_with_ort_static(path: Path, output: Path, feeds: list[Feed]) -> None:
    """Run `quantize_static`, with the same types and per-channel weights."""
    source = onnx.load(path)
    if source.opset_import[0].version < 13:  # per-channel weights need it
        source = onnx.version_converter.convert_version(source, 13)
    reader = SimpleNamespace(get_next=iter([*feeds, None]).__next__)
    unsigned = quantization.QuantType.QUInt8
    quantization.quantize_static(source, output, reader, per_channel=True, activation_type=unsigned)


def quantize_with_ort_dynamic(path: Path, output: Path, feeds: list[Feed]) -> None:
    """Run `quantize_dynamic`, which ONNX Runtime recommends for transformers."""
    quantization.quantize_dynamic(path, output, per_channel=True)


def benchmark_model(name: str, directory: Path) -> list[str]:
    """Return the table rows of model `name`."""
    path = real_models.get_model_path(name)
    feeds = create_text_inputs() if name == "minilm" else create_image_inputs(hal.load(path))
    quantizers = {"hal.quantize": quantize_with_hal, "quantize_static": quantize_with_ort_static}
    quantizers |= {"quantize_dynamic": quantize_with_ort_dynamic} if name == "minilm" else {}
    runs: dict[str, Callable[[Feed], Any]] = {
        "float": partial(ort.InferenceSession(path).run, None)
    }
    seconds = {}
    for variant, quantize in quantizers.items():
        output, started = directory / f"{name}.{variant}.onnx", time.perf_counter()
        quantize(path, output, feeds[::2])
        seconds[variant] = time.perf_counter() - started
        if quantize is quantize_with_hal:
            compiled = hal.compile(output, backends=["cpu"], cache=False)
            runs[variant] = lambda feed, run=compiled.run: list(run(feed).values())
        else:
            runs[variant] = partial(ort.InferenceSession(output).run, None)
    outputs = {
        variant: np.array([run(feed)[0] for feed in feeds[1::2]]) for variant, run in runs.items()
    }
    expected = outputs["float"]
    times = measure_interleaved({variant: partial(run, feeds[0]) for variant, run in runs.items()})
    return [
        f"| {name} | {variant} "
        f"| {np.linalg.norm(outputs[variant] - expected) / np.linalg.norm(expected):.1%} "
        f"| {times[variant] * 1e3:.2f} | {times['float'] / times[variant]:.2f}x "
        f"| {seconds[variant]:.1f} |"
        for variant in quantizers
    ]


def main() -> None:
    """Print the table."""
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    ort.set_default_logger_severity(3)
    print(
        "| Model | Quantizer | Held-out error | Run, ms | Speed-up over float | Quantization, s |"
    )
    print("|---" * 6 + "|")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as directory:
        for name in ("resnet18", "resnet50", "minilm"):
            print(*benchmark_model(name, Path(directory)), sep="\n", flush=True)


if __name__ == "__main__":
    main()
