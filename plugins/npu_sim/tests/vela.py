"""Compares the simulated cycles and SRAM with those of Arm's Vela, for docs/npu-sim.md."""

import numpy as np

import hal

VELA_ESTIMATES = {
    "kws_int8": (89_900, 22),
    "vww_int8": (220_870, 73),
    "resnet8_int8": (201_747, 51),
    "ad01_int8": (201_184, 0.75),
    "mobilenet_v2_224_int8": (7_860_707, 1_474),
}
"""Vela 5.2's cycles and KiB of SRAM, for Ethos-U55-128 with shared SRAM."""


def format_comparison_row(name, data_directory):
    """Return the table cells for model `name`: cycles, stalls, Vela's cycles, ratio and SRAM."""
    hints = {"npu_sim": {"preset": "ethos-u55-128"}}
    path = data_directory / "tflite" / f"{name}.tflite"
    with hal.compile(path, backends=["npu_sim"], hints=hints) as compiled:
        (desc,) = compiled.inputs
        x = np.zeros((1, *desc.shape[1:]), desc.dtype)
        counters = compiled.profile(x, runs=1).partitions[0].counters
    cycles, (vela_cycles, vela_sram_kib) = counters["cycles"], VELA_ESTIMATES[name]
    counts = (f"{count:,.0f}" for count in (cycles, counters["stall_cycles"], vela_cycles))
    sizes = (f"{kib:g}" for kib in (round(counters["peak_sram_bytes"] / 1024), vela_sram_kib))
    return [name, *counts, f"{cycles / vela_cycles:.2f}", *sizes]
