"""Real models for benchmarks and tests: downloaded from Hugging Face, or built from its weights."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import platformdirs

from hal.storage.atomic_write import write_atomically

MODEL_DIRECTORY = platformdirs.user_cache_path("nnhal-models")
IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)
REAL_MODELS = ("resnet18", "resnet50", "minilm", "minilm-int8", "piper")

_DOWNLOADS = {
    "minilm": ("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"),
    "minilm-int8": ("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx"),
    "piper": ("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"),
}


def download_file(repository: str, file: str) -> Path:
    """Return the path of `file` from a Hugging Face `repository`, downloading it if needed."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    cached = try_to_load_from_cache(repository, file)
    return Path(cached if isinstance(cached, str) else hf_hub_download(repository, file))


def get_model_path(name: str) -> Path:
    """Return the ONNX file of one of `REAL_MODELS`, "mobilenetv2" or "mobilenetv2-SEED"."""
    if name in _DOWNLOADS:
        return download_file(*_DOWNLOADS[name])
    path = MODEL_DIRECTORY / f"{name}.onnx"
    if not path.exists():
        build: Callable[[str], Any] = (
            _build_resnet if name.startswith("resnet") else _build_mobilenet_v2
        )
        MODEL_DIRECTORY.mkdir(parents=True, exist_ok=True)
        with write_atomically(path) as temporary_path:
            temporary_path.write_bytes(build(name).SerializeToString())
    return path


def create_inputs(name: str, batch: int = 1, length: int = 128) -> dict[str, Any]:
    """Return seeded inputs. Piper's noise is disabled, so that its output is deterministic."""
    rng = np.random.default_rng(0)
    if name.startswith("minilm"):
        ids = rng.integers(1000, 20000, (batch, length))
        return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": ids * 0}
    if name == "piper":
        return {
            "input": rng.integers(1, 100, (batch, length // 4)),
            "input_lengths": np.full(batch, length // 4),
            "scales": np.array([0, 1, 0], np.float32),
        }
    return {"image": rng.standard_normal((batch, 3, 224, 224), np.float32)}


class _ClassifierBuilder:
    """Collects the nodes of an image classifier whose batch size is dynamic."""

    def __init__(self) -> None:
        self.nodes: list[Any] = []
        self.weights: list[Any] = []

    def add(self, op_type: str, *inputs: Any, **attrs: Any) -> str:
        from onnx import helper, numpy_helper

        name = f"{op_type.lower()}{len(self.nodes)}"
        names = [x if isinstance(x, str) else f"{name}.{i}" for i, x in enumerate(inputs)]
        for value, input_name in zip(inputs, names, strict=True):
            if not isinstance(value, str):
                self.weights.append(
                    numpy_helper.from_array(np.asarray(value, np.float32), input_name)
                )
        self.nodes.append(helper.make_node(op_type, names, [f"{name}.out"], name, **attrs))
        return f"{name}.out"

    def add_conv(self, x: str, weight: Any, bias: Any, stride: int, group: int = 1) -> str:
        size = weight.shape[-1]
        shape = {"kernel_shape": [size] * 2, "pads": [size // 2] * 4, "strides": [stride] * 2}
        return self.add("Conv", x, weight, bias, group=group, **shape)

    def build_classifier(self, x: str, weight: Any, bias: Any, name: str) -> Any:
        from onnx import TensorProto, helper

        self.add(
            "Gemm", self.add("Flatten", self.add("GlobalAveragePool", x)), weight, bias, transB=1
        )
        self.nodes[-1].output[0] = "logits"
        image = helper.make_tensor_value_info("image", TensorProto.FLOAT, ["batch", 3, 224, 224])
        logits = helper.make_tensor_value_info("logits", TensorProto.FLOAT, ["batch", len(bias)])
        graph = helper.make_graph(self.nodes, name, [image], [logits], self.weights)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def _build_resnet(name: str) -> Any:
    """Build from timm's weights (Ross Wightman, Apache-2.0), with batch norm folded in."""
    from safetensors.numpy import load_file

    weights = load_file(download_file(f"timm/{name}.a1_in1k", "model.safetensors"))
    net = _ClassifierBuilder()

    def add_conv(x: str, conv: str, norm: str, stride: int = 1) -> str:
        scale = weights[f"{norm}.weight"] / np.sqrt(weights[f"{norm}.running_var"] + 1e-5)
        bias = weights[f"{norm}.bias"] - weights[f"{norm}.running_mean"] * scale
        return net.add_conv(x, weights[f"{conv}.weight"] * scale[:, None, None, None], bias, stride)

    x = net.add("Relu", add_conv("image", "conv1", "bn1", 2))
    x = net.add("MaxPool", x, kernel_shape=[3, 3], pads=[1] * 4, strides=[2, 2])
    for block in sorted(
        {key.rsplit(".", 2)[0] for key in weights if key.endswith(".conv1.weight")}
    ):
        depth = 3 if f"{block}.conv3.weight" in weights else 2
        stride = 2 if block.endswith(".0") and block != "layer1.0" else 1
        y = x
        for i in range(1, depth + 1):
            y = add_conv(y, f"{block}.conv{i}", f"{block}.bn{i}", stride if i == depth - 1 else 1)
            y = net.add("Relu", y) if i < depth else y
        if f"{block}.downsample.0.weight" in weights:
            x = add_conv(x, f"{block}.downsample.0", f"{block}.downsample.1", stride)
        x = net.add("Relu", net.add("Add", y, x))
    return net.build_classifier(x, weights["fc.weight"], weights["fc.bias"], name)


def _build_mobilenet_v2(name: str) -> Any:
    """Build the published architecture, with seeded random weights."""
    rng, net = np.random.default_rng(int(name.partition("-")[2] or 0)), _ClassifierBuilder()

    def add_conv(
        x: str, shape: tuple[int, ...], stride: int = 1, group: int = 1, gain: int = 2
    ) -> str:
        weight = rng.standard_normal(shape) * np.sqrt(gain / np.prod(shape[1:]))
        y = net.add_conv(x, weight, rng.standard_normal(shape[0]) / 10, stride, group)
        return net.add("Clip", y, 0, 6) if gain == 2 else y

    x, width = add_conv("image", (32, 3, 3, 3), 2), 32
    stages = (
        (1, 16, 1, 1),
        (6, 24, 2, 2),
        (6, 32, 3, 2),
        (6, 64, 4, 2),
        (6, 96, 3, 1),
        (6, 160, 3, 2),
    )
    for expansion, out_width, repeats, stride in (*stages, (6, 320, 1, 1)):
        for repeat in range(repeats):
            hidden_width = width * expansion
            y = add_conv(x, (hidden_width, width, 1, 1)) if expansion > 1 else x
            y = add_conv(y, (hidden_width, 1, 3, 3), 1 if repeat else stride, hidden_width)
            y = add_conv(y, (out_width, hidden_width, 1, 1), gain=1)
            x, width = net.add("Add", x, y) if repeat else y, out_width
    head = rng.standard_normal((1000, 1280)) / 36
    return net.build_classifier(add_conv(x, (1280, width, 1, 1)), head, np.zeros(1000), name)
