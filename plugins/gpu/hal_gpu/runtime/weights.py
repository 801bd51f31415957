"""A program's constants on disk: a file for each large one, and one for all the others.

A model gets a program for each input shape. Their large files are hard links to one another, so a
new shape packs no weights and takes no more disk space.
"""

import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
import xxhash

from hal.plugin import Array

Weights = dict[str, Callable[[], Array]]
"""By digest, a function that reads each constant's bytes. It is called only if needed."""

_MIN_LINKED_BYTES = 1 << 18
_SMALL_WEIGHTS_FILE = "weights.bin"

_written_files: dict[str, tuple[Path, int]] = {}
"""By digest, the latest file that this process wrote for each large constant, and its hash."""


def save_weights(directory: Path, sizes: Mapping[str, int], weights: Weights) -> None:
    """Write the constants that have these digests and sizes."""
    with open(directory / _SMALL_WEIGHTS_FILE, "wb") as small_weights:
        for digest, size in sizes.items():
            if size < _MIN_LINKED_BYTES:
                small_weights.write(weights[digest]().data)
            else:
                path = directory / f"{digest}.bin"
                _written_files[digest] = (
                    path,
                    _link_existing_file(digest, path) or _write_file(weights[digest](), path),
                )


def _link_existing_file(digest: str, path: Path) -> int | None:
    """Hard-link an intact earlier file to `path` and return its hash, or return None."""
    if digest in _written_files:
        existing_path, expected_hash = _written_files[digest]
        with suppress(OSError, ValueError):
            if xxhash.xxh3_128_intdigest(np.memmap(existing_path, mode="r").data) == expected_hash:
                os.link(existing_path, path)
                return expected_hash
    return None


def _write_file(data: Array, path: Path) -> int:
    path.write_bytes(data.data)
    return xxhash.xxh3_128_intdigest(data.data)


def load_weights(directory: Path, sizes: Mapping[str, int]) -> Weights:
    """Open what `save_weights` wrote."""
    small_weights, start, weights = (
        np.fromfile(directory / _SMALL_WEIGHTS_FILE, np.uint8),
        0,
        Weights(),
    )
    for digest, size in sizes.items():
        if size < _MIN_LINKED_BYTES:
            weights[digest] = partial(np.frombuffer, small_weights.data, np.uint8, size, start)
            start += size
        else:
            weights[digest] = partial(np.memmap, directory / f"{digest}.bin", mode="r", shape=size)
    return weights
