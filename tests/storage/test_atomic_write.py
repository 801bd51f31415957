import os
import stat
import subprocess
import sys

import pytest

from hal.storage.atomic_write import write_atomically
from tests.fakes import ROOT

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs links, modes and pipes")


def write_file(path, data):
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(data)


def test_a_link_stays_a_link_and_a_private_file_private(tmp_path):
    file, link = tmp_path / "file", tmp_path / "link"
    file.touch(mode=0o600)
    link.symlink_to(file)
    with write_atomically(link) as temporary_path:
        temporary_path.write_bytes(b"new")
        assert stat.S_IMODE(temporary_path.stat().st_mode) == 0o600
    assert link.is_symlink()
    assert (file.read_bytes(), stat.S_IMODE(file.stat().st_mode)) == (b"new", 0o600)


def test_a_pipe_is_written_to_and_not_replaced(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with open(os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        with (
            write_atomically(tmp_path / "pipe") as temporary_path,
            temporary_path.open("w+b") as file,
        ):
            file.write(b"few")
            file.seek(0)  # as a saved model's writer does
            file.write(b"n")
        assert reader.read() == b"new"


def test_a_log_that_standard_output_is_appended_to_keeps_its_lines(tmp_path):
    (log := tmp_path / "log").write_bytes(b"earlier\n")
    script = """if True:
        from pathlib import Path
        from tests.storage.test_atomic_write import write_file
        write_file(Path("/dev/stdout"), b"page ")
        print("later")"""
    with log.open("ab") as stream:
        subprocess.run([sys.executable, "-c", script], stdout=stream, cwd=ROOT, check=True)
    assert log.read_bytes() == b"earlier\npage later\n"


def test_a_failed_write_leaves_the_old_file(tmp_path):
    write_file(tmp_path / "file", b"old")
    with pytest.raises(KeyboardInterrupt), write_atomically(tmp_path / "file") as temporary_path:
        temporary_path.write_bytes(b"ne")
        raise KeyboardInterrupt
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]
