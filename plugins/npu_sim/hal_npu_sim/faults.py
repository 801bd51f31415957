"""Fault injection, with which apps test their error recovery."""

import os
import threading

from hal import BackendError, DeviceLostError
from hal_npu_sim.hints import FaultHints

OFFLINE_REASON = "the device is offline (injected by the fault hint)"


class FaultInjector:
    """Counts one executor's runs, and injects the configured fault into them."""

    def __init__(self) -> None:
        self._run_count = 0

    def inject(self, faults: FaultHints, cancelled: threading.Event) -> None:
        """Raise, abort or block as `faults` specifies. Return when the run may start."""
        self._run_count += 1
        fault = faults.fault if self._run_count > faults.fault_after else None
        if fault == "lost":
            raise DeviceLostError("npu_sim lost its device (injected by the fault hint)")
        if fault == "offline":
            raise BackendError(f"npu_sim cannot run: {OFFLINE_REASON}")
        if fault == "crash":
            os.abort()
        if fault in ("busy", "hang"):
            cancelled.wait(faults.busy_seconds if fault == "busy" else None)
