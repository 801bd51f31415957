"""A backend that runs Neg and injects faults. A child process that uses it imports no onnx."""

import ctypes
import os
import sys
import threading
import time

import numpy as np
from pydantic import BaseModel

import hal
from hal.plugin import Backend, Capabilities, Compiler, Device, Executor, hookimpl

CRASH, HANG, HANG_WITH_GIL, LOSE_DEVICE, RAISE_ERROR, WAIT_FOR_CANCEL, RETURN_PID = range(101, 108)
"""An input that contains one of these values triggers that behavior."""


def create_rows(value, row_count=1):
    return np.full((row_count, 4), value, np.float32)


class Hints(BaseModel):
    add: float = 0


class FlakyPlugin:
    """While the file `directory/STAGE` exists, that stage ("open", "compile", "run") crashes."""

    def __init__(self, directory, name="flaky", **capabilities):
        self.__name__, self.directory = name, directory
        self.warm_up_seconds = 0
        self.capabilities = Capabilities(**capabilities)

    def enter_stage(self, stage):
        with (self.directory / "log").open("a") as log:
            log.write(f"{stage} {os.getpid()}\n")
        if (self.directory / stage).exists():
            if (self.directory / stage).read_text() == "hang":
                time.sleep(60)
            ctypes.string_at(0)

    def get_pids(self, stage):
        lines = (self.directory / "log").read_text().splitlines()
        return [int(line.split()[1]) for line in lines if line.startswith(stage)]

    @hookimpl
    def hal_devices(self):
        self.enter_stage("open")
        return [Device(name=self.__name__, type="npu", capabilities=self.capabilities)]

    @hookimpl
    def hal_create_backend(self, device):
        return _Backend(device)

    @hookimpl
    def hal_create_compiler(self):
        self.enter_stage("compile")
        return _Compiler()

    @hookimpl
    def hal_create_executor(self):
        return _Executor(self)


class _Backend(Backend):
    hints_model = Hints

    def check(self, op):
        return None if op.type == "Neg" else "only Neg is supported"


class _Compiler(Compiler):
    def compile(self, graph, context):
        (context.folder / "program").write_text("negate")


class _Executor(Executor):
    def __init__(self, plugin):
        self.plugin = plugin
        self.cancel_event = threading.Event()

    def run_with(self, inputs, context):
        self.cancel_event = threading.Event()
        context.on_cancel(self.cancel_event.set)
        return [self.run(inputs)[0] + np.float32(context.hints.add if context.hints else 0)]

    def run(self, inputs):
        (x,) = inputs
        self.plugin.enter_stage("run")
        time.sleep(self.plugin.warm_up_seconds)
        self.plugin.warm_up_seconds = 0
        if CRASH in x:
            print("bad DMA address", file=sys.stderr)
            ctypes.string_at(0)
        if HANG in x:
            time.sleep(60)
        if HANG_WITH_GIL in x:
            ctypes.PyDLL(None).sleep(60)  # holds the GIL
        if LOSE_DEVICE in x:
            raise hal.DeviceLostError("unplugged")
        if RAISE_ERROR in x or (WAIT_FOR_CANCEL in x and self.cancel_event.wait(60)):
            raise ValueError("no result")
        return [np.full_like(x, os.getpid()) if RETURN_PID in x else -x]
