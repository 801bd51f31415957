"""Batch inference over many machines, with Dask (`pip install "dask[distributed]"`).

    python examples/dask_inference.py                   # two workers on this machine
    python examples/dask_inference.py tcp://HOST:8786   # an existing cluster

The model is sent as bytes. Each worker compiles it once, for its own hardware.
"""

import sys
from pathlib import Path
from typing import Any

import numpy as np
from distributed import Client, LocalCluster, WorkerPlugin, get_worker

import hal

HERE = Path(__file__).parent


class Compiled(WorkerPlugin):
    """Compiles the model on every worker, including those that join or restart later."""

    name = "nnhal-model"

    def __init__(self, model: bytes, **options: Any) -> None:
        self.model, self.options = model, options

    def setup(self, worker: Any) -> None:
        self.compiled = hal.compile(self.model, **self.options)

    def teardown(self, worker: Any) -> None:
        self.compiled.close()


def classify(images: np.ndarray) -> np.ndarray:
    """Return the most probable class of each image. This is the task that workers run."""
    compiled = get_worker().plugins[Compiled.name].compiled
    return compiled.run(images)["probabilities"].argmax(axis=1)


def predict(client: Client, images: np.ndarray, chunk: int = 10) -> np.ndarray:
    """Classify all `images`, with `chunk` images per task."""
    chunks = [images[start : start + chunk] for start in range(0, len(images), chunk)]
    return np.concatenate(client.gather(client.map(classify, chunks, pure=False)))


def local_cluster() -> LocalCluster:
    """Return a cluster of two worker processes that listen only on the loopback address."""
    return LocalCluster(
        n_workers=2,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address=None,
        scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
    )


def main(cluster: LocalCluster | str) -> None:
    with Client(cluster) as client:
        client.register_plugin(Compiled((HERE / "digits.onnx").read_bytes(), threads=1))
        digits = predict(client, np.load(HERE / "digits.npy"))
    correct_count = np.count_nonzero(digits == np.load(HERE / "digits_answers.npy"))
    print(f"{correct_count} of {len(digits)} digits are right")


if __name__ == "__main__":
    if sys.argv[1:]:
        main(sys.argv[1])
    else:
        with local_cluster() as local:
            main(local)
