"""Reads calibration samples from arrays, files or a directory, as validated model inputs."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from hal.descriptors import Array, TensorDesc, is_float
from hal.errors import InputError, format_names
from hal.runtime.input_validation import InputValidator
from hal.tools.array_files import read_inputs
from hal.tools.images import ImageOptions
from hal.tools.progress import track_progress

Feed = dict[str, Any]

_ARRAY_SUFFIXES = (".npy", ".npz", ".json")
_MAX_RUN_INPUT_BYTES = 1 << 19
"""A larger batch is split, since calibration holds all of a run's activations at once."""


def list_sample_files(path: Path) -> tuple[list[Path], list[Path]]:
    """Return the sample files and the skipped files under `path`, which may be a file itself."""
    from PIL import Image

    if not path.is_dir():
        return [path], []
    suffixes = {*_ARRAY_SUFFIXES}
    suffixes.update(s for s, kind in Image.registered_extensions().items() if kind in Image.OPEN)
    visible_files = sorted(
        file
        for file in path.rglob("*")
        if not file.is_dir() and not any(part[0] == "." for part in file.relative_to(path).parts)
    )
    return (
        [file for file in visible_files if file.suffix.lower() in suffixes],
        [file for file in visible_files if file.suffix.lower() not in suffixes],
    )


class SampleReader:
    """Iterates over `source`, yielding one run's inputs at a time. Files are read lazily."""

    def __init__(
        self, source: Any, descs: Sequence[TensorDesc], image_options: ImageOptions
    ) -> None:
        self.notes: list[str] = []
        self.sample_count = 0
        """The number of samples yielded so far. Each row of a batch counts as one."""
        self._descs, self._image_options = descs, image_options
        self._validator = InputValidator(descs)
        if isinstance(source, str | os.PathLike):
            source = self._list_files(Path(source).expanduser())
        elif isinstance(source, Mapping) or hasattr(source, "__array__"):
            source = [source]
        elif not isinstance(source, Iterable):
            type_name = type(source).__name__
            raise InputError(
                f"samples must be arrays, dicts of arrays or a directory, not {type_name}"
            )
        self._items: Iterable[Any] = source

    def __iter__(self) -> Iterator[Feed]:
        for index, item in enumerate(track_progress(self._items, "Calibrating")):
            is_file = isinstance(item, str | os.PathLike)
            inputs = self._read_file(Path(item)) if is_file else item
            try:
                feeds = list(self._split_into_runs(self._validator.to_dict(inputs)))
                for feed in track_progress(feeds, "Calibrating"):
                    yield self._validate_feed(feed)
            except InputError as error:
                raise InputError(f"{item if is_file else f'sample {index}'}: {error}") from error
        if not self.sample_count:
            raise InputError("there are no samples: quantization requires representative inputs")

    def _list_files(self, directory: Path) -> list[Path]:
        files, skipped_files = list_sample_files(directory)
        skipped_names = [path.name for path in skipped_files]
        if not files:
            detail = f", only {format_names(skipped_names)}" if skipped_names else ""
            raise InputError(
                f"{directory} contains no samples (.npz, .npy, .json or images){detail}"
            )
        if skipped_names:
            self.notes.append(
                f"Skipped files that are neither arrays nor images: {format_names(skipped_names)}"
            )
        return files

    def _read_file(self, path: Path) -> Feed:
        descs = self._descs
        if path.suffix.lower() in _ARRAY_SUFFIXES:  # the file may contain several samples
            descs = [desc.model_copy(update={"shape": None}) for desc in descs]
        # Selecting the only input by name lets the file contain other arrays, such as labels.
        spec = f"{descs[0].name}={path}" if len(descs) == 1 else str(path)
        return read_inputs([spec], descs, self._image_options)

    def _split_into_runs(self, inputs: Feed) -> Iterator[Feed]:
        """Split a stack or a batch of samples into the inputs of individual runs."""
        self._validator.check_names(inputs)
        samples_by_input = {
            d.name: _split_samples(inputs[d.name], d) for d in self._descs if d.name in inputs
        }
        if len({len(samples) for samples in samples_by_input.values()}) > 1:
            counts = format_names(
                f"{len(samples)} for {name!r}" for name, samples in samples_by_input.items()
            )
            raise InputError(f"the inputs have different numbers of samples: {counts}")
        for values in zip(*samples_by_input.values(), strict=True):
            feed = dict(zip(samples_by_input, values, strict=True))
            batch_size = self._get_batch_size(feed)
            self.sample_count += 1 if batch_size is None else batch_size
            if batch_size is None:
                yield feed
                continue
            batch_bytes = max(1, sum(value.nbytes for value in values))
            step = max(1, _MAX_RUN_INPUT_BYTES * batch_size // batch_bytes)
            for start in range(0, batch_size, step):
                yield {name: value[start : start + step] for name, value in feed.items()}

    def _get_batch_size(self, feed: Feed) -> int | None:
        """Return the size of the dynamic first axis that all inputs share, or None."""
        for desc in self._descs:
            shape = desc.shape or ()
            value = feed.get(desc.name, ())
            if len(shape) < 2 or isinstance(shape[0], int) or np.ndim(value) != len(shape):
                return None
        lengths = {len(value) for value in feed.values()}
        return lengths.pop() if len(lengths) == 1 else None

    def _validate_feed(self, feed: Feed) -> Feed:
        """Return a copy of `feed` in the model's input types, or raise InputError."""
        validated = {}
        for desc, value in zip(self._descs, self._validator.validate(feed), strict=True):
            if isinstance(value, np.ndarray):
                if is_float(value.dtype) and np.isnan(value).any():
                    raise InputError(f"input {desc.name!r} contains NaN")
                value = value.copy()  # a generator may reuse one buffer for every sample
            validated[desc.name] = value
        return validated


def _split_samples(value: Any, desc: TensorDesc) -> Sequence[Any] | Array:
    """Split `value` into arrays for the input `desc`, adding a batch axis if it has none."""
    if desc.shape is None or desc.sequence or value is None:
        return [value]
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise InputError(f"input {desc.name!r} cannot be converted to an array: {error}") from error
    rank, batch = len(desc.shape), desc.shape[0] if desc.shape else None
    if array.ndim == rank + 1:
        return array
    if array.ndim == rank - 1:
        return [array[None]]
    if array.ndim == rank and isinstance(batch, int) and batch and len(array) % batch == 0:
        return [array[start : start + batch] for start in range(0, len(array), batch)]
    return [array]
