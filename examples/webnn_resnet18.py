"""Builds ResNet-18 with WebNN from its safetensors weights, and labels photos.

    pip install safetensors huggingface-hub
    python examples/webnn_resnet18.py cat.png coffee.jpg --labels imagenet_labels.txt

The weights are timm's resnet18.a1_in1k (Ross Wightman, Apache-2.0), downloaded on first use.
"""

import argparse
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps
from safetensors.numpy import load_file

from hal import webnn


def resnet18(
    context: webnn.MLContext, weights: dict[str, np.ndarray], batch: int = 1
) -> webnn.MLGraph:
    """Build a graph from a normalized "image" of [batch, 3, 224, 224] to 1,000 "probabilities"."""
    builder = webnn.MLGraphBuilder(context)

    def load_weights(name: str) -> webnn.MLOperand:
        return builder.constant(weights[name])

    def add_conv_bn(x: webnn.MLOperand, name: str, norm: str, stride: int = 1) -> webnn.MLOperand:
        filter = load_weights(f"{name}.weight")
        padding = [filter.shape[-1] // 2] * 4
        return builder.batch_normalization(
            builder.conv2d(x, filter, padding=padding, strides=[stride, stride], label=name),
            load_weights(f"{norm}.running_mean"),
            load_weights(f"{norm}.running_var"),
            scale=load_weights(f"{norm}.weight"),
            bias=load_weights(f"{norm}.bias"),
            label=norm,
        )

    x = builder.relu(
        add_conv_bn(builder.input("image", [batch, 3, 224, 224], "float32"), "conv1", "bn1", 2)
    )
    x = builder.max_pool2d(x, window_dimensions=[3, 3], padding=[1, 1, 1, 1], strides=[2, 2])
    for block in (f"layer{layer}.{index}" for layer in (1, 2, 3, 4) for index in (0, 1)):
        downsamples = f"{block}.downsample.0.weight" in weights
        y = builder.relu(add_conv_bn(x, f"{block}.conv1", f"{block}.bn1", 2 if downsamples else 1))
        y = add_conv_bn(y, f"{block}.conv2", f"{block}.bn2")
        skip = (
            add_conv_bn(x, f"{block}.downsample.0", f"{block}.downsample.1", 2)
            if downsamples
            else x
        )
        x = builder.relu(y + skip)
    features = builder.reshape(builder.average_pool2d(x), [batch, 512])
    logits = builder.gemm(
        features, load_weights("fc.weight"), c=load_weights("fc.bias"), b_transpose=True
    )
    return builder.build({"probabilities": builder.softmax(logits, 1)})


def read_photo(path: Path) -> np.ndarray:
    """Return the center crop of a photo, normalized as in training."""
    with Image.open(path) as photo:
        square = ImageOps.fit(ImageOps.exif_transpose(photo).convert("RGB"), (224, 224))
    pixels = (np.asarray(square) / 255 - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)
    return pixels.transpose(2, 0, 1)[None].astype(np.float32)


def main() -> None:
    parser = argparse.ArgumentParser(description="Label photos with ResNet-18, built in WebNN.")
    parser.add_argument("photos", nargs="+", type=Path)
    parser.add_argument("--labels", type=Path, help="ImageNet's class names, one on each line")
    parser.add_argument("--weights", type=Path, help="a safetensors file, instead of a download")
    parser.add_argument("--device", choices=["cpu", "gpu", "npu"])
    args = parser.parse_args()

    if args.weights is None:
        from huggingface_hub import hf_hub_download

        args.weights = hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")
    labels = [f"class {index}" for index in range(1000)]
    if args.labels:  # some lists start with a class for the background
        labels = args.labels.read_text(encoding="utf-8-sig").strip().splitlines()[-1000:]
        if len(labels) < 1000:
            parser.error(f"{args.labels} has {len(labels)} names, and there are 1,000 classes")

    with webnn.create_context(device_type=args.device) as context:
        graph = resnet18(context, load_file(args.weights))
        print("Running on", ", ".join(graph.plan.backends))
        for path in args.photos:
            scores = context.compute(graph, {"image": read_photo(path)})["probabilities"][0]
            print(f"{path.name}: {labels[scores.argmax()]} ({scores.max():.0%})")


if __name__ == "__main__":
    main()
