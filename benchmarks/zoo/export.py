"""Exports public models from Hugging Face, with real inputs and PyTorch's output for the first.

    python benchmarks/zoo/export.py DIRECTORY PHOTOS [NAME ...]

Run it in a separate environment, with torch, transformers<5, onnxscript and pillow. Speech comes
from the espeak-ng program. Half of the models go through each of PyTorch's two exporters.
"""

import io
import shutil
import subprocess
import sys
import wave
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers as hf
from huggingface_hub import hf_hub_download
from PIL import Image

SENTENCES = (
    "The ferry leaves the harbour at nine, and it is never late.",
    "I wanted to like this film, but the plot made no sense at all.",
    "What a warm, funny and clever story about growing old.",
    "Add the flour slowly, then stir until the dough is smooth.",
    "The battery died after two days and nobody answered my letters.",
    "Heavy rain is expected in the north, with strong winds by evening.",
    "She opened the door and found the whole family waiting.",
    "The capital of France is a city on the river Seine.",
)
Tensors = dict[str, torch.Tensor]


@dataclass
class Export:
    """A module, a call that returns its named outputs, sample inputs, and their dynamic axes."""

    module: torch.nn.Module
    call: Callable[..., Tensors]
    samples: list[Tensors]
    axes: dict[str, dict[int, str]] = field(default_factory=dict)
    dynamo: bool = False


class _PositionalModule(torch.nn.Module):
    def __init__(self, export: Export) -> None:
        super().__init__()
        self.module, self.call, self.names = export.module, export.call, list(export.samples[0])

    def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(self.call(**dict(zip(self.names, inputs, strict=True))).values())


def _select_outputs(module: Any, *names: str) -> Callable[..., Tensors]:
    def call(**inputs: torch.Tensor) -> Tensors:
        outputs = module(**inputs)
        return {name: outputs[name] for name in names}

    return call


def _create_image_samples(repository: str, **options: Any) -> list[Tensors]:
    processor = hf.AutoImageProcessor.from_pretrained(repository, use_fast=False, **options)
    paths = sorted(p for p in Path(sys.argv[2]).iterdir() if p.suffix in (".png", ".jpg"))
    images = [Image.open(path).convert("RGB") for path in paths]
    images += [image.transpose(Image.Transpose.FLIP_LEFT_RIGHT) for image in images]
    return [{"pixel_values": processor(i, return_tensors="pt").pixel_values} for i in images]


def _create_text_samples(repository: str) -> list[Tensors]:
    tokenize = hf.AutoTokenizer.from_pretrained(repository)
    return [dict(tokenize(s, return_tensors="pt", return_token_type_ids=False)) for s in SENTENCES]


def _iterate_speech_samples(repository: str) -> Iterator[Tensors]:
    processor = hf.AutoFeatureExtractor.from_pretrained(repository)
    for sentence in SENTENCES:
        wav_bytes = subprocess.check_output(["espeak-ng", "--stdout", "-s", "150", sentence])
        with wave.open(io.BytesIO(wav_bytes)) as sound:
            amplitudes = np.frombuffer(sound.readframes(len(wav_bytes)), np.int16) / 32768
            times = np.arange(0, len(amplitudes), sound.getframerate() / 16000)
        resampled = np.interp(times, np.arange(len(amplitudes)), amplitudes)
        yield dict(processor(resampled, sampling_rate=16000, return_tensors="pt"))


_BATCH_AXES, _TOKEN_AXES = {0: "batch"}, {0: "batch", 1: "tokens"}
_TEXT_INPUT_AXES = {"input_ids": _TOKEN_AXES, "attention_mask": _TOKEN_AXES}


def prepare_vit(repository: str = "google/vit-base-patch16-224") -> Export:
    model = hf.ViTForImageClassification.from_pretrained(repository)
    return Export(
        model,
        _select_outputs(model, "logits"),
        _create_image_samples(repository),
        {"pixel_values": _BATCH_AXES},
        True,
    )


def prepare_dinov2(repository: str = "facebook/dinov2-small") -> Export:
    model = hf.Dinov2Model.from_pretrained(repository)
    call = _select_outputs(model, "pooler_output", "last_hidden_state")
    return Export(model, call, _create_image_samples(repository), {"pixel_values": _BATCH_AXES})


def prepare_detr(repository: str = "facebook/detr-resnet-50") -> Export:
    from safetensors.torch import load_file

    config = hf.DetrConfig.from_pretrained(repository)
    config.use_timm_backbone = config.use_pretrained_backbone = False
    config.backbone = config.backbone_kwargs = None
    config.backbone_config = hf.ResNetConfig(out_features=[f"stage{i}" for i in (1, 2, 3, 4)])
    model = hf.DetrForObjectDetection(config)
    weights = load_file(hf_hub_download(repository, "model.safetensors"))
    model.load_state_dict(
        {_translate_timm_key(k): v for k, v in weights.items() if "_tracked" not in k}
    )
    samples = _create_image_samples(repository, size={"shortest_edge": 320, "longest_edge": 480})
    axes = {"pixel_values": {0: "batch", 2: "height", 3: "width"}}
    return Export(model, _select_outputs(model, "logits", "pred_boxes"), samples, axes)


def _translate_timm_key(key: str) -> str:
    """Translate the key of a ResNet weight in DETR's checkpoint from timm's to transformers'."""
    prefix, separator, suffix = key.partition("conv_encoder.model.")
    if not separator:
        return key
    *block, part, tensor = suffix.replace("downsample.", "downsample").split(".")
    kind = "convolution" if part.startswith("conv") or part == "downsample0" else "normalization"
    module_path = "embedder.embedder"
    if block:
        layer = "shortcut" if part.startswith("down") else f"layer.{int(part[-1]) - 1}"
        module_path = f"encoder.stages.{int(block[0][-1]) - 1}.layers.{block[1]}.{layer}"
    return f"{prefix}{separator}{module_path}.{kind}.{tensor}"


def prepare_distilbert(
    repository: str = "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
) -> Export:
    model = hf.DistilBertForSequenceClassification.from_pretrained(repository)
    return Export(
        model, _select_outputs(model, "logits"), _create_text_samples(repository), _TEXT_INPUT_AXES
    )


def prepare_t5(repository: str = "google-t5/t5-small") -> Export:
    model = hf.T5EncoderModel.from_pretrained(repository)
    return Export(
        model,
        _select_outputs(model, "last_hidden_state"),
        _create_text_samples(repository),
        _TEXT_INPUT_AXES,
        True,
    )


def prepare_whisper(repository: str = "openai/whisper-tiny") -> Export:
    model = hf.WhisperModel.from_pretrained(repository).encoder
    call = _select_outputs(model, "last_hidden_state")
    return Export(
        model,
        call,
        list(_iterate_speech_samples(repository)),
        {"input_features": _BATCH_AXES},
        True,
    )


def prepare_wav2vec2(repository: str = "facebook/wav2vec2-base-960h") -> Export:
    model = hf.Wav2Vec2ForCTC.from_pretrained(repository)
    axes = {"input_values": {0: "batch", 1: "samples"}}
    return Export(
        model, _select_outputs(model, "logits"), list(_iterate_speech_samples(repository)), axes
    )


def _prepare_decoder_step(repository: str, dynamo: bool) -> Export:
    """Return a decoder step: new tokens after a key-value cache, with Optimum's input names."""
    model = hf.AutoModelForCausalLM.from_pretrained(repository, attn_implementation="eager").eval()

    def flatten_cache(prefix: str, cache: Any) -> Tensors:
        pairs = enumerate(cache.to_legacy_cache())
        return {f"{prefix}.{i}.{n}": t for i, p in pairs for n, t in zip(("key", "value"), p)}  # noqa: B905

    def call(input_ids: Any, attention_mask: Any, position_ids: Any, **past: Any) -> Tensors:
        tensors, cache = list(past.values()), hf.DynamicCache()
        for layer, (key, value) in enumerate(zip(tensors[::2], tensors[1::2], strict=True)):
            cache.update(key, value, layer)
        causal_mask = torch.arange(attention_mask.shape[1]) <= position_ids[:, None, :, None]
        is_visible = causal_mask & attention_mask[:, None, None, :].bool()
        mask = torch.where(is_visible, 0.0, torch.finfo(torch.float32).min)
        out = model(
            input_ids, attention_mask=mask, position_ids=position_ids, past_key_values=cache
        )
        return {"logits": out.logits, **flatten_cache("present", out.past_key_values)}

    samples = []
    for text in _create_text_samples(repository):
        ids = text["input_ids"]
        cache = model(ids[:, :-3], past_key_values=hf.DynamicCache()).past_key_values
        new = {"input_ids": ids[:, -3:], "position_ids": torch.arange(ids.shape[1])[None, -3:]}
        samples.append(text | new | flatten_cache("past_key_values", cache))
    axes = {name: {0: "batch", 2: "past"} for name in samples[0]}
    axes |= {"input_ids": _TOKEN_AXES, "position_ids": _TOKEN_AXES}
    return Export(model, call, samples, axes | {"attention_mask": {0: "batch", 1: "all"}}, dynamo)


def prepare_gpt2() -> Export:
    return _prepare_decoder_step("distilbert/distilgpt2", dynamo=False)


def prepare_smollm2() -> Export:
    return _prepare_decoder_step("HuggingFaceTB/SmolLM2-135M-Instruct", dynamo=True)


def _write_export(export: Export, directory: Path) -> None:
    export.module.eval()
    first = export.samples[0]
    expected = export.call(**first)
    np.savez(directory / "expected.npz", **{k: v.numpy() for k, v in expected.items()})
    for i, sample in enumerate(export.samples):
        np.savez(directory / f"inputs{i}.npz", **{k: v.numpy() for k, v in sample.items()})
    if export.dynamo:  # dynamo treats an axis of size 1 as static
        example = tuple(torch.cat([x, x]) for x in first.values())
        options = {"dynamic_shapes": (tuple(export.axes[name] for name in first),)}
    else:
        example, options = tuple(first.values()), {"dynamic_axes": export.axes, "opset_version": 17}
    names = {"input_names": list(first), "output_names": list(expected)}
    module, path = _PositionalModule(export).eval(), directory / "model.onnx"
    torch.onnx.export(module, example, path, dynamo=export.dynamo, **names, **options)


def _write_kokoro(directory: Path) -> None:
    """Copy the published ONNX model. Its voices are separate files, so the style is noise."""
    file = hf_hub_download("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx")
    shutil.copyfile(file, directory / "model.onnx")
    rng = np.random.default_rng(0)
    for i in range(len(SENTENCES)):
        np.savez(
            directory / f"inputs{i}.npz",
            input_ids=np.pad(rng.integers(43, 69, (1, 8 + i)), [(0, 0), (1, 1)]),
            style=rng.normal(0, 0.1, (1, 256)).astype(np.float32),
            speed=np.ones(1, np.float32),
        )


if __name__ == "__main__":
    functions = (
        prepare_distilbert,
        prepare_vit,
        prepare_whisper,
        prepare_gpt2,
        prepare_detr,
        prepare_dinov2,
        prepare_t5,
        prepare_wav2vec2,
        prepare_smollm2,
    )
    preparers = {function.__name__.removeprefix("prepare_"): function for function in functions}
    torch.set_grad_enabled(False)
    for name in sys.argv[3:] or [*preparers, "kokoro"]:
        directory = Path(sys.argv[1], name)
        directory.mkdir(parents=True, exist_ok=True)
        _write_kokoro(directory) if name == "kokoro" else _write_export(
            preparers[name](), directory
        )
