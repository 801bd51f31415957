"""Automatic selection, with a software adapter that is marked as real hardware."""

import json
import subprocess
import sys

from tests.fakes import DIGITS

SCRIPT = f"""
import sys, numpy, hal
gpu = hal.get_backend("gpu")
gpu.device = gpu.device.model_copy(update={{"simulated": False}})
compiled = hal.compile({str(DIGITS)!r})
compiled.run(numpy.load({str(DIGITS.with_name("digits.npy"))!r}))
print(compiled.plan.model_dump_json(), "hal.runtime.selection.benchmark" in sys.modules, sep="\\n")
"""


def test_the_gpu_is_measured_and_a_second_process_measures_nothing(gpu, cache_dir):
    first, second = (
        subprocess.check_output([sys.executable, "-c", SCRIPT], text=True).splitlines()
        for _ in "ab"
    )
    measured = {m["backends"][0]: m for m in json.loads(first[0])["measurements"]}
    assert measured["gpu"]["seconds"] and measured["cpu"]["seconds"]
    assert (first[1], second) == ("True", [first[0], "False"])
