"""Writes and reads the saved form: one zip file, which docs/saved-models.md specifies."""

from __future__ import annotations

import json
import os
import shutil
import struct
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from typing import TYPE_CHECKING, Any

import xxhash
from pydantic import BaseModel, TypeAdapter, ValidationError

from hal.artifacts.device_snapshot import find_available_backend
from hal.artifacts.manifest import Build, Incompatibility, Manifest
from hal.artifacts.weight_collector import collect_weights, track_weights
from hal.errors import ModelError
from hal.formats.file_type import ARCHIVE_MARKER, diagnose_non_model, is_archive_header
from hal.formats.loading import to_absolute_path
from hal.graph.interface import Interface
from hal.graph.model import Model
from hal.options import Options
from hal.planning.plan import Shapes
from hal.registry.hints import remove_unsaved_hints
from hal.storage.atomic_write import write_atomically
from hal.storage.output_paths import FileFormat
from hal.storage.record_store import RecordStore
from hal.version import __version__

if TYPE_CHECKING:
    import onnx_ir

FORMAT_VERSION = 1
MACHINE_OPTIONS = {"cache", "threads", "isolate", "compile_timeout"}
"""The options that are specific to a machine, and are not saved."""
_CHECKSUM_LENGTH = 32
"""The file ends with this many hex digits, the zip's comment: the XXH3-128 of all before them."""


class _Header(BaseModel):
    """header.json: the member that every later release must read."""

    release: str
    interface: Interface
    options: dict[str, Any]
    builds: int


def save_archive(model: Model, options: Options, builds: Sequence[Build], path: Path) -> None:
    """Write `model`, its `options` and its `builds` to `path`, atomically."""
    model.check_output_paths(FileFormat.COMPILED, path)
    options = remove_unsaved_hints(options)
    header = _Header(
        release=__version__,
        interface=model.interface,
        options=options.model_dump(mode="json", exclude=MACHINE_OPTIONS, exclude_defaults=True),
        builds=len(builds),
    )
    with write_atomically(path) as temporary_path:
        with zipfile.ZipFile(temporary_path, "w", strict_timestamps=False) as archive:
            archive.comment = bytes(_CHECKSUM_LENGTH)
            archive.writestr(ARCHIVE_MARKER, str(FORMAT_VERSION))
            archive.writestr("header.json", header.model_dump_json())
            _write_graph(archive, model.read_graph())
            _write_builds(archive, builds, RecordStore(options.cache))
        checksum, _ = _read_checksums(temporary_path)
        with temporary_path.open("r+b") as file:
            file.seek(-_CHECKSUM_LENGTH, os.SEEK_END)
            file.write(checksum)
    collect_weights()


def _write_graph(archive: zipfile.ZipFile, graph: onnx_ir.Model) -> None:
    from hal.graph.serialization import pack_model

    track_weights(graph)
    graph_bytes, weights = pack_model(graph)
    archive.writestr("model/graph.onnx", graph_bytes)
    for location, array in weights.items():
        archive.writestr(f"model/{location}", array.data)


def _write_builds(archive: zipfile.ZipFile, builds: Sequence[Build], store: RecordStore) -> None:
    """Write the manifest and the files of each build to `archive`.

    Builds for different shapes mostly have identical weight files, which are stored once.
    """
    members_by_digest: dict[str, str] = {}
    for index, build in enumerate(builds):
        if not build.directory.path.is_dir():  # it was evicted, and loading compiles it again
            continue
        archive.writestr(f"builds/{index}.json", build.manifest.model_dump_json())
        shared_members: dict[str, str] = {}
        new_members: dict[str, str] = {}
        for name, path in build.directory.list_files().items():
            digest = store.compute_file_digest(path) if len(builds) > 1 else ""
            if digest in members_by_digest and members_by_digest[digest] not in shared_members:
                shared_members[members_by_digest[digest]] = name
            else:
                new_members[digest] = f"builds/{index}/{name}"
                archive.write(path, new_members[digest])
        if shared_members:
            archive.writestr(f"builds/{index}.shared.json", json.dumps(shared_members))
        members_by_digest |= new_members


def is_model_archive(path: Path) -> bool:
    """Return whether `path` is a saved compiled model."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return is_archive_header(file.read(64))


class ModelArchive:
    """A saved file whose checksum and format version have been verified."""

    def __init__(self, path: Path, store: RecordStore) -> None:
        self.path = to_absolute_path(path)
        self.checksum = _verify_checksum(self.path, store)
        with _open_zip(self.path, self.checksum) as archive:
            version = archive.read(ARCHIVE_MARKER).decode(errors="replace")[:20]
            if version != str(FORMAT_VERSION):
                raise ModelError(
                    f"{path} has format version {version}, and this release reads version "
                    f"{FORMAT_VERSION}. Upgrade nnhal"
                )
            self.header = _Header.model_validate_json(archive.read("header.json"))

    def load_model(self) -> Model:
        """Return the portable model, whose graph is read on first use."""
        return Model(
            str(self.path),
            self.header.interface,
            source=_ArchiveSource(self.path, self.checksum),
            source_files={self.path: FileFormat.COMPILED},
        )

    def find_build(self, shapes: Shapes) -> SavedBuild | Incompatibility | None:
        """Return the build for these input shapes, or None if none was saved for them."""
        if self.header.release != __version__:
            return Incompatibility(f"they are from release {self.header.release}")
        all_shapes = {desc.name: desc.shape for desc in self.header.interface.inputs} | {**shapes}
        for index, manifest in self._read_manifests().items():
            if incompatibility := manifest.find_incompatibility(check_version=True):
                return incompatibility
            if name := find_available_backend(manifest.offline + manifest.failed):
                reason = f"they were planned while backend {name!r} was offline or failing"
                return Incompatibility(reason)
            if manifest.plan.shapes == all_shapes:
                return SavedBuild(self, index, manifest)
        return None

    def _read_manifests(self) -> dict[int, Manifest]:
        """Return the valid manifests, by build index."""
        manifests = {}
        with _open_zip(self.path, self.checksum) as archive:
            for index in range(min(self.header.builds, len(archive.namelist()))):
                with suppress(KeyError, ValidationError):
                    data = archive.read(f"builds/{index}.json")
                    manifests[index] = Manifest.model_validate_json(data)
        return manifests


@dataclass(frozen=True)
class SavedBuild:
    """One build in a `ModelArchive`."""

    archive: ModelArchive
    index: int
    manifest: Manifest

    def extract_artifacts(self, directory: Path) -> Manifest:
        """Copy the build's artifacts into `directory`, and return its manifest."""
        prefix, shared_member = f"builds/{self.index}/", f"builds/{self.index}.shared.json"
        for partition_index in range(len(self.manifest.parts)):
            (directory / str(partition_index)).mkdir()
        with _open_zip(self.archive.path, self.archive.checksum) as archive:
            members, file_names = archive.namelist(), {}
            if shared_member in members:
                file_names = TypeAdapter(dict[str, str]).validate_json(archive.read(shared_member))
            file_names |= {m: m.removeprefix(prefix) for m in members if m.startswith(prefix)}
            for member, name in file_names.items():
                relative = PureWindowsPath(name)
                if relative.anchor or ".." in relative.parts or not relative.parts:
                    raise ModelError(f"{self.archive.path} holds the unsafe path {name!r}")
                target = directory.joinpath(*relative.parts)
                target.parent.mkdir(parents=True, exist_ok=True)
                with archive.open(member) as source, target.open("wb") as file:
                    shutil.copyfileobj(source, file, 1 << 20)
        return self.manifest


@dataclass
class _ArchiveSource:
    """The `Source` of a saved model: reads its graph on demand."""

    path: Path
    digest: str

    def read(self) -> onnx_ir.Model:
        from hal.graph.serialization import unpack_model

        with _open_zip(self.path, self.digest) as archive:
            names = (name for name in archive.namelist() if name.startswith("model/"))
            files = {name.removeprefix("model/"): archive.read(name) for name in names}
        try:
            graph = unpack_model(files["graph.onnx"], files)
            return Model.from_ir(graph, str(self.path)).read_graph()
        except ModelError:
            raise
        except Exception as error:  # protobuf, onnx_ir and numpy each raise their own types
            raise ModelError(f"{self.path} holds a damaged graph: {error!r}") from error

    def cache_interface(self, interface: Interface) -> None:
        """Do nothing: the file's header holds the interface."""

    def copy_to(self, directory: Path) -> _ArchiveSource:
        """Copy the file into `directory`, and return a source that reads the copy."""
        return _ArchiveSource(shutil.copyfile(self.path, directory / self.path.name), self.digest)


@contextmanager
def _open_zip(path: Path, checksum: str) -> Iterator[zipfile.ZipFile]:
    """Open the file. Raises `ModelError` if it is damaged or no longer has this `checksum`."""
    try:
        archive = zipfile.ZipFile(path)
    except (OSError, zipfile.BadZipFile, ValueError, NotImplementedError, struct.error) as error:
        raise ModelError(f"{path} cannot be read: {error}") from error
    try:
        with archive:
            members = archive.infolist()
            if archive.comment != checksum.encode():
                raise ModelError(f"{path} changed after loading. Load it again")
            # Reading uncompressed, disjoint members allocates no more than the file's size.
            if any(m.compress_type != zipfile.ZIP_STORED or m.flag_bits & 1 for m in members) or (
                sum(member.file_size for member in members) > path.stat().st_size
            ):
                raise ModelError(f"{path} is damaged: it has compressed or overlapping members")
            yield archive
    except (zipfile.BadZipFile, KeyError, EOFError, ValidationError, NotImplementedError) as error:
        raise ModelError(f"{path} is damaged: {error}") from error


def _verify_checksum(path: Path, store: RecordStore) -> str:
    """Return the file's checksum. Raises `ModelError` if the content does not match it."""
    try:
        with path.open("rb") as file:
            header = file.read(1024)
        if not is_archive_header(header):
            cause = (
                diagnose_non_model(header) or "was not written by CompiledModel.save. Use hal.load"
            )
            raise ModelError(f"{path} {cause}")
        key = f"saved {store.compute_file_digest(path)}"
        if verified_checksum := store.read(key):
            return verified_checksum.decode()
        actual, expected = _read_checksums(path)
    except OSError as error:
        raise ModelError(f"{path} cannot be read: {error.strerror}") from error
    if actual != expected:
        if zipfile.is_zipfile(path):
            raise ModelError(f"{path} is damaged: its checksum is wrong. Copy or save it again")
        raise ModelError(f"{path} is cut off (truncated) or damaged. Copy or save it again")
    store.write(key, actual)
    return actual.decode()


def _read_checksums(path: Path) -> tuple[bytes, bytes]:
    """Return the checksum of the file's content, and the checksum that is stored at its end."""
    hasher = xxhash.xxh3_128()
    with path.open("rb") as file:
        remaining_bytes = max(0, os.fstat(file.fileno()).st_size - _CHECKSUM_LENGTH)
        while chunk := file.read(min(remaining_bytes, 1 << 20)):
            hasher.update(chunk)
            remaining_bytes -= len(chunk)
        return hasher.hexdigest().encode(), file.read()
