import os
import signal
import subprocess
import sys

import pytest

from hal.ipc import stall_detector
from tests.runtime.gated_plugin import wait_until


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
def test_a_child_that_waits_for_a_busy_compiler_has_not_stalled(monkeypatch):
    monkeypatch.setattr(stall_detector, "STALL_SECONDS", 0)
    command = ["sh", "-c", "sh -c 'echo; while :; do :; done'; exit"]
    with subprocess.Popen(command, process_group=0, stdout=subprocess.PIPE) as child:
        try:
            child.stdout.readline()
            detector = stall_detector.StallDetector(child.pid)
            assert not any(detector.has_stalled() for _ in range(3))
            os.killpg(child.pid, signal.SIGSTOP)
            wait_until(detector.has_stalled)
        finally:
            os.killpg(child.pid, signal.SIGKILL)
