import os
import signal
import sys
import tempfile

import pytest

from hal.artifacts import directory


@pytest.fixture(autouse=True)
def _use_private_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))


def test_closing_the_last_directory_removes_its_parent(tmp_path):
    first, second = (next(directory.iter_temporary_directories()) for _ in range(2))
    first.close()
    assert (first.path.exists(), second.path.exists()) == (False, True)
    second.close()
    assert not list(tmp_path.iterdir())


@pytest.mark.skipif(sys.platform == "win32", reason="needs fork and flock")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_new_process_removes_only_orphaned_directories(tmp_path):
    user_directory = tmp_path / "nnhal-main"
    (user_directory / "hal").mkdir(parents=True)
    (tmp_path / f"nnhal-{'0' * 32}").symlink_to(user_directory)
    open_directory = next(directory.iter_temporary_directories())
    initial_paths = set(tmp_path.iterdir())
    if (pid := os.fork()) == 0:
        try:
            _orphan = next(directory.iter_temporary_directories())
        finally:
            os.kill(os.getpid(), signal.SIGKILL)
    os.waitpid(pid, 0)
    assert set(tmp_path.iterdir()) > initial_paths
    directory._remove_orphaned_directories.cache_clear()
    directory._remove_orphaned_directories(str(tmp_path))
    assert set(tmp_path.iterdir()) == initial_paths
    assert open_directory.path.exists()
    assert (user_directory / "hal").exists()
