import os
import signal
import subprocess
import sys

import onnx
import pytest

from tests.fakes import CHAIN, ROOT, parse_model

SCRIPT = """
import hashlib, signal
import hal
from hal.__main__ import run
from tests.fakes import FakePlugin

def block_in_native_code(graph, context):
    print("ready", flush=True)
    hashlib.pbkdf2_hmac("sha256", b"", b"", 2**31 - 1)

def convert_interrupt(graph, context):
    try:
        print("ready", flush=True)
        signal.pause()
    except KeyboardInterrupt:
        raise RuntimeError("initialization failed")

signal.signal(signal.SIGINT, signal.default_int_handler)  # SIG_IGN would be inherited.
hal.register(FakePlugin(on_compile={callback}))
run()
"""


@pytest.mark.skipif(sys.platform == "win32", reason="sends a POSIX signal")
@pytest.mark.parametrize(
    ("command", "callback"),
    [
        ("run", "block_in_native_code"),
        ("compile", "block_in_native_code"),
        ("run", "convert_interrupt"),
    ],
)
def test_sigint_exits_with_130_and_deletes_temporary_files(tmp_path, command, callback):
    onnx.save(parse_model(CHAIN), model_path := tmp_path / "model.onnx")
    (output_path := tmp_path / "output").write_text("previous content")
    options = "--backends", "fake", "--no-cache", "--output", output_path
    with subprocess.Popen(
        [sys.executable, "-c", SCRIPT.format(callback=callback), command, model_path, *options],
        cwd=ROOT,
        env=os.environ | {"TMPDIR": str(tmp_path)},
        stdout=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            assert process.stdout.readline() == "ready\n"
            with pytest.raises(subprocess.TimeoutExpired):  # Lets it enter the blocking call.
                process.wait(0.3)
            process.send_signal(signal.SIGINT)
            assert process.wait(60) == 130
        finally:
            process.kill()
    assert sorted(tmp_path.iterdir()) == [model_path, output_path]
    assert output_path.read_text() == "previous content"
