"""`hal.load`. A file that has been compiled before is recognized by its hash, and not parsed."""

from __future__ import annotations

import os
import shutil
import stat
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from hal.descriptors import Array, FrozenModel
from hal.errors import ModelError, OptionError, format_names
from hal.formats.file_type import diagnose_non_model, is_tflite
from hal.garbage_collection import pause_garbage_collection
from hal.graph.interface import Interface
from hal.graph.model import Model
from hal.storage.hashing import compute_content_digest, compute_digest, compute_source_digest
from hal.storage.output_paths import FileFormat
from hal.storage.record_store import RecordStore

if TYPE_CHECKING:
    import onnx
    import onnx_ir

ModelInput: TypeAlias = "Model | str | os.PathLike[str] | bytes | onnx.ModelProto | onnx_ir.Model"

_MAX_RETAINED_BYTES = 8 << 20
"""A file up to this size stays in memory, so its model remains usable if it is deleted."""


def compute_core_fingerprint() -> str:
    """Return a hash that changes with this package's release or source."""
    return compute_source_digest(Path(__file__).parents[1])


def load(
    model: ModelInput,
    *,
    signature: str | None = None,
    cache: bool | str | os.PathLike[str] = True,
) -> Model:
    """Load an ONNX or TFLite model from a path, bytes, a `ModelProto` or an `onnx_ir.Model`.

    The format is detected from the content. `signature` selects a signature of a TFLite model, and
    `cache` is as for `compile`. Raises a `ModelError` that names the defect of an invalid file.
    """
    if isinstance(model, Model):
        return model
    if isinstance(model, str | os.PathLike):
        return _load_source(_open_file(Path(model), signature, RecordStore(cache)))
    if isinstance(model, bytes | bytearray | memoryview):
        data, store = bytes(model), RecordStore(cache)
        digest = compute_content_digest(data)
        return _load_source(_FileSource("the model in bytes", None, data, digest, signature, store))
    return _load_object(model)


class _CacheRecord(FrozenModel):
    """The cache entry for the content of a model file."""

    interface: Interface
    file_digests: dict[str, str]
    file_format: FileFormat


@dataclass
class _FileSource:
    """The `ModelSource` of a file or of bytes, with the hashes that they had when loaded."""

    name: str
    path: Path | None
    data: bytes | None
    """The content, unless it is a file that exceeds `_MAX_RETAINED_BYTES`."""
    content_digest: str
    signature: str | None
    store: RecordStore
    file_digests: dict[str, str] = field(default_factory=dict)
    """The hash of each external data file, by its location."""
    is_cached: bool = False
    file_format: FileFormat = FileFormat.ONNX

    @property
    def digest(self) -> str:
        return compute_digest(self.content_digest, str(self.signature), *self.file_digests.values())

    @property
    def cache_key(self) -> str:
        return f"model {compute_core_fingerprint()} {self.content_digest} {self.signature}"

    def read(self) -> onnx_ir.Model:
        model = replace(self).parse_model()
        if model.digest != self.digest:
            raise ModelError(f"{self.name} or its weights changed after loading. Load it again")
        return model.read_graph()

    def cache_interface(self, interface: Interface) -> None:
        if not self.is_cached:
            record = _CacheRecord(
                interface=interface, file_digests=self.file_digests, file_format=self.file_format
            )
            self.store.write(self.cache_key, record)
            replace(self).load_from_cache()  # This caches the file hashes for the next start.

    def copy_to(self, directory: Path) -> _FileSource:
        if self.path is None:
            return self
        model_files = [self.path.name] if self.data is None else []
        for location in (*model_files, *self.file_digests):
            (directory / location).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(self.path.parent / location, directory / location)
        return replace(self, path=directory / self.path.name)

    def load_from_cache(self) -> Model | None:
        """Return the model without its graph, if the cache has a record of it and its weights."""
        record = self.store.read_json(_CacheRecord, self.cache_key)
        if record is None or not self._has_current_files(record):
            return None
        self.file_digests, self.file_format = record.file_digests, record.file_format
        self.is_cached = True
        return self._create_model(record.interface, None)

    def _has_current_files(self, record: _CacheRecord) -> bool:
        """Return whether the external files still have the hashes in `record`."""
        if self.path is None:
            return not record.file_digests
        try:
            if self.data is None:  # Memoize the hash of the model file, since it is being reused.
                self.store.compute_file_digest(self.path)
            return all(
                self.store.compute_file_digest(self.path.parent / location) == digest
                for location, digest in record.file_digests.items()
            )
        except OSError:
            return False

    def _create_model(self, interface: Interface, graph: onnx_ir.Model | None) -> Model:
        source_files: dict[Path, FileFormat | None] = {}
        if self.path:
            source_files = {self.path.parent / location: None for location in self.file_digests}
            source_files[self.path] = self.file_format
        return Model(self.name, interface, graph, self, source_files)

    @pause_garbage_collection()
    def parse_model(self) -> Model:
        """Read the graph, and compute the hashes from the same bytes."""
        if self.data is not None:
            data = np.frombuffer(self.data, np.uint8).copy()
        else:
            assert self.path is not None
            try:
                data = np.fromfile(self.path, np.uint8)
            except OSError as error:
                raise _create_open_error(self.path, error) from error
            self.content_digest = compute_content_digest(data)
        self.file_digests = {}
        model = self._import_model(data)
        return self._create_model(model.interface, model.read_graph())

    def _import_model(self, data: Array) -> Model:
        header = bytes(data[:1024])
        if diagnosis := diagnose_non_model(header):
            raise ModelError(f"{self.name} {diagnosis}")
        read_file = cache(self._read_weights_file) if self.path else None
        if is_tflite(header):
            from hal.formats import tflite

            self.file_format = FileFormat.TFLITE
            graph = tflite.read_model(bytes(data), self.name, self.signature, read_file)
            return Model.from_ir(graph, self.name)
        if self.signature is not None:
            raise OptionError(f"{self.name} is an ONNX model, and only TFLite has signatures")
        from hal.formats import onnx_file

        graph = onnx_file.parse_model(data, self.name)
        return onnx_file.create_model(graph, self.name, read_file)

    def _read_weights_file(self, location: str) -> Array:
        assert self.path is not None
        file = self.path.parent / location
        if not stat.S_ISREG(file.stat().st_mode):
            raise OSError("it is not a regular file")
        data = np.fromfile(file, np.uint8)
        self.file_digests[location] = compute_content_digest(data)
        return data


def to_absolute_path(path: Path) -> Path:
    """Expand a user's model path, so that it stays valid if the working directory changes."""
    if "\0" in str(path):
        raise ModelError(f"{str(path)!r:.60} is not a path. Pass a model's content as bytes")
    return Path(os.path.expanduser(path)).absolute()


def _open_file(path: Path, signature: str | None, store: RecordStore) -> _FileSource:
    name, path = str(path), to_absolute_path(path)
    try:
        if path.is_dir():
            entries = [p.relative_to(path) for g in ("*", "*/*") for p in sorted(path.glob(g))]
            models = format_names(str(p) for p in entries if p.suffix in (".onnx", ".tflite"))
            raise ModelError(f"{name} is a directory, not a file. Models in it: {models}")
        if path.stat().st_size <= _MAX_RETAINED_BYTES:
            data = path.read_bytes()
            return _FileSource(name, path, data, compute_content_digest(data), signature, store)
        with path.open("rb") as file:
            if diagnosis := diagnose_non_model(file.read(1024)):
                raise ModelError(f"{name} {diagnosis}")
        has_cache = store.get_entry_path("records")
        digest = store.compute_file_digest(path, memoize=False) if has_cache else ""
        return _FileSource(name, path, None, digest, signature, store)
    except OSError as error:
        raise _create_open_error(path, error) from error


def _create_open_error(path: Path, error: OSError) -> ModelError:
    if isinstance(error, FileNotFoundError):
        return ModelError(f"{path} does not exist: no such file")
    return ModelError(f"{path} cannot be read: {error.strerror}")


def _load_source(source: _FileSource) -> Model:
    return source.load_from_cache() or source.parse_model()


@pause_garbage_collection()
def _load_object(model: Any) -> Model:
    import onnx
    import onnx_ir

    from hal.formats import onnx_file

    if isinstance(model, onnx.ModelProto):
        name = f"model {model.graph.name!r}"
        graph = onnx_file.import_proto(model, name)
    elif isinstance(model, onnx_ir.Model):
        name = f"model {model.graph.name!r}"
        graph = onnx_file.import_ir(model, name)
    else:
        raise ModelError(
            f"cannot load a {type(model).__name__}: "
            "pass a path, bytes, an onnx.ModelProto or an onnx_ir.Model"
        )
    return onnx_file.create_model(graph, name, None)
