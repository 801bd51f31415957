"""Reads the tensors that a model stores in external files."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path, PureWindowsPath
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from hal.descriptors import Array
from hal.errors import ModelError
from hal.graph import limits
from hal.graph.copying import replace_tensors
from hal.graph.serialization import tensor_from_bytes

ReadFile = Callable[[str], Array]
"""Returns the bytes of the weights file at a location relative to the model's directory."""


class _Region(NamedTuple):
    """The data of one tensor. Tied weights have equal regions."""

    path: Path
    start: int
    end: int
    dtype: ir.DataType
    shape: tuple[int, ...]


def load_external_tensors(model: ir.Model, name: str, read_file: ReadFile | None) -> list[Path]:
    """Replace each external tensor by its data, so that later changes to a file have no effect.

    Without `read_file`, files are read from each tensor's `base_dir`, and their paths are returned.
    """
    tensors: dict[_Region, ir.ExternalTensor] = {}

    def collect_tensor(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        if isinstance(tensor, ir.ExternalTensor):
            tensors.setdefault(_get_region(tensor, name, read_file), tensor)
        return tensor

    def read_tensor(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        if not isinstance(tensor, ir.ExternalTensor):
            return tensor
        region = _get_region(tensor, name, read_file)
        if region not in loaded_tensors:
            data = _read_region(region, _describe_tensor(tensor, name), read_file)
            loaded_tensors[region] = tensor_from_bytes(data, region.dtype, region.shape)
        return loaded_tensors[region]

    replace_tensors(model, collect_tensor)
    if not tensors:
        return []
    limits.check_size(model)
    limits.check_unstored_bytes(_count_overlap(sorted(tensors)), "overlapping external weights")
    loaded_tensors: dict[_Region, ir.TensorProtocol] = {}
    replace_tensors(model, read_tensor)
    return [] if read_file else [region.path for region in tensors]


def read_external_bytes(tensor: ir.ExternalTensor, name: str, read_file: ReadFile | None) -> Array:
    """Return the bytes of one tensor of the model `name`, after validating its location."""
    return _read_region(
        _get_region(tensor, name, read_file), _describe_tensor(tensor, name), read_file
    )


def read_context_binary(location: str, name: str, read_file: ReadFile | None) -> bytes:
    """Return the content of the file that an EPContext node refers to."""
    description = f"{name} stores an EPContext binary in {location!r}"
    path = _parse_location(location, description, read_file is not None)
    assert read_file is not None
    try:
        return read_file(path.as_posix()).tobytes()
    except OSError as error:
        raise _create_read_error(description, error) from error


def _describe_tensor(tensor: ir.ExternalTensor, name: str) -> str:
    return f"{name} stores the weights {tensor.name!r} in {os.fspath(tensor.location)!r}"


def _parse_location(location: str, description: str, has_directory: bool) -> Path:
    """Return `location` as a path relative to the model's directory, which it must not leave."""
    # Only the text is checked: a symbolic link, as in the Hugging Face cache, may point anywhere.
    relative = PureWindowsPath(location)
    if relative.anchor or ".." in relative.parts or not relative.parts or "\0" in location:
        raise ModelError(
            f"{description}, which is outside the model's directory. Such a path is rejected"
        )
    if not has_directory:
        raise ModelError(
            f"{description}, an external file. Load it by its path, so that its directory is known"
        )
    return Path(*relative.parts)


def _create_read_error(description: str, error: OSError) -> ModelError:
    problem = "is missing" if isinstance(error, FileNotFoundError) else "cannot be read"
    return ModelError(f"{description}, which {problem} ({error}). Put it in the model's directory")


def _get_region(tensor: ir.ExternalTensor, name: str, read_file: ReadFile | None) -> _Region:
    location, description = os.fspath(tensor.location), _describe_tensor(tensor, name)
    relative = _parse_location(location, description, bool(read_file or tensor.base_dir))
    start, shape = tensor.offset or 0, tensor.shape.numpy()
    limits.check_shape(tensor.name or "", shape)
    if start < 0 or tensor.length not in (None, tensor.nbytes):
        raise ModelError(
            f"{description} with offset {start} and length {tensor.length}, "
            f"but their shape needs {tensor.nbytes:,} bytes"
        )
    path = relative if read_file else Path(tensor.base_dir, relative).absolute()
    return _Region(path, start, start + tensor.nbytes, tensor.dtype, shape)


def _count_overlap(sorted_regions: list[_Region]) -> int:
    """Return the number of bytes that are read again for another region."""
    end_offsets: dict[Path, int] = {}
    byte_count = 0
    for region in sorted_regions:
        previous_end = end_offsets.get(region.path, 0)
        byte_count += max(0, min(previous_end, region.end) - region.start)
        end_offsets[region.path] = max(previous_end, region.end)
    return byte_count


def _read_region(region: _Region, description: str, read_file: ReadFile | None) -> Array:
    byte_count = region.end - region.start
    try:
        if read_file:
            data = read_file(region.path.as_posix())[region.start : region.end]
        elif region.path.stat().st_size >= region.end:  # np.fromfile allocates before it reads.
            data = np.fromfile(region.path, np.uint8, byte_count, offset=region.start)
        else:
            data = np.empty(0, np.uint8)
    except OSError as error:
        raise _create_read_error(description, error) from error
    if len(data) != byte_count:
        raise ModelError(
            f"{description}, which is truncated or a Git LFS pointer: "
            f"{byte_count:,} bytes should start at offset {region.start:,}. Download it again"
        )
    return data
