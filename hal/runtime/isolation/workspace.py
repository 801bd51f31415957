"""The temporary files of an isolated engine and its child processes."""

from __future__ import annotations

import tempfile
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from hal.artifacts.directory import ArtifactDirectory, iter_temporary_directories
from hal.compilation.request import CompileRequest
from hal.errors import BackendError
from hal.storage.record_store import RecordStore


class Workspace:
    """A temporary directory with private copies of a model's files, from which a child restarts.

    The application may delete or overwrite the originals. The first of `sources` that can be copied
    is used. If none can, `request` reads the files of the last one.
    """

    def __init__(self, *sources: CompileRequest) -> None:
        root = next(iter_temporary_directories(), None)
        if root is None:
            raise BackendError("isolate=True needs a temporary directory, and none is writable")
        self._root = root
        self.request = sources[-1]
        for source in sources:
            with suppress(OSError):
                directory = self.create_subdirectory()
                self.request = source.copy_files(directory.path)
                directory.persist()
                break
        if sources[-1].store.directory is None:  # a restart must not compile again
            self.request = replace(self.request, store=RecordStore(root.path / "cache"))

    def create_subdirectory(self) -> ArtifactDirectory:
        """Create an empty directory in the workspace."""
        self._root.path.mkdir(parents=True, exist_ok=True)
        return ArtifactDirectory(Path(tempfile.mkdtemp(dir=self._root.path)))

    def close(self) -> None:
        """Remove all files."""
        self._root.close()
