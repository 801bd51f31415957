"""Trains digits.onnx, and writes its samples. Needs `pip install torch scikit-learn onnx pillow`.

The data is scikit-learn's copy of "Optical Recognition of Handwritten Digits" (E. Alpaydin and
C. Kaynak, 1998, UCI Machine Learning Repository, CC BY 4.0): 1,797 images of 8 x 8 pixels.
"""

from pathlib import Path

import numpy as np
import torch
from PIL import Image
from sklearn.datasets import load_digits
from torch import nn

EXAMPLES_DIRECTORY = Path(__file__).parent
HELD_OUT_COUNT = 297
CLASS_NAMES = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")


def train_network(images: torch.Tensor, labels: torch.Tensor) -> nn.Module:
    network = nn.Sequential(
        *(nn.Conv2d(1, 16, 3, padding=1), nn.ReLU()),
        *(nn.Conv2d(16, 32, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Dropout(0.3), nn.Linear(32 * 4 * 4, 10)),
    )
    optimizer = torch.optim.AdamW(network.parameters(), lr=3e-3)
    for _ in range(30):
        for batch in torch.randperm(len(images)).split(50):
            optimizer.zero_grad()
            nn.functional.cross_entropy(network(images[batch]), labels[batch]).backward()
            optimizer.step()
    return nn.Sequential(*network, nn.Softmax(dim=1)).eval()


def main() -> None:
    torch.manual_seed(0)
    torch.set_num_threads(1)
    digits = load_digits()
    images = torch.tensor(digits.images[:, None] / 16, dtype=torch.float32)
    labels = torch.tensor(digits.target)
    network = train_network(images[:-HELD_OUT_COUNT], labels[:-HELD_OUT_COUNT])
    images, labels = images[-HELD_OUT_COUNT:], labels[-HELD_OUT_COUNT:]
    correct_count = (network(images).argmax(1) == labels).sum()
    print(f"{correct_count} of {HELD_OUT_COUNT} held-out images are classified correctly")

    torch.onnx.export(
        network,
        (images[:1],),
        EXAMPLES_DIRECTORY / "digits.onnx",
        input_names=["image"],
        output_names=["probabilities"],
        dynamic_axes={"image": {0: "batch"}, "probabilities": {0: "batch"}},
        opset_version=17,
        dynamo=False,
    )
    # Samples are held-out images: the first seven, and the first hundred of any digit.
    seven = images[labels == 7][0, 0].numpy()
    Image.fromarray(np.rint(seven * 255).astype(np.uint8)).save(EXAMPLES_DIRECTORY / "digit.png")
    np.save(EXAMPLES_DIRECTORY / "digits.npy", images[:100].numpy())
    np.save(EXAMPLES_DIRECTORY / "digits_answers.npy", labels[:100].numpy())
    (EXAMPLES_DIRECTORY / "labels.txt").write_text("\n".join(CLASS_NAMES) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
