"""Runs each check in its own process, two at a time, and prints a table for each kind."""

import argparse
import importlib
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from tabulate import tabulate

import hal
from hal.ipc.worker import Worker

KINDS = ("faults", "memory", "cache")


def list_jobs(scale: float) -> list[tuple[str, tuple[Any, ...]]]:
    """Return each check's module name and arguments, with the full counts times `scale`."""

    def scale_counts(*counts: int) -> list[int]:
        return [max(5, round(count * scale)) for count in counts]

    jobs = [("faults", ("cpu", *scale_counts(180))), ("faults", ("npu_sim", *scale_counts(20)))]
    for backend in hal.get_backends():
        is_software_gpu = backend.device.type == "gpu" and backend.device.simulated
        counts = (20_000, 200, 200) if is_software_gpu else (100_000, 1000, 1000)
        jobs.append(("memory", (backend.name, False, *scale_counts(*counts))))
    jobs.append(("memory", ("cpu", True, *scale_counts(100_000, 20, 1000))))
    return [*jobs, ("cache", (*scale_counts(300),))]


def run_job(kind: str, arguments: tuple[Any, ...]) -> dict[str, Any]:
    """Run one check, with its own cache and temporary directory."""
    start_time = time.monotonic()
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "tmp").mkdir()
        env = {"HAL_CACHE_DIR": f"{directory}/cache", "TMPDIR": f"{directory}/tmp"}
        module_name = f"benchmarks.soak.{kind}"
        with Worker(importlib.import_module, module_name, env=env, quiet=True) as worker:
            row: dict[str, Any] = worker.call("run_check", *arguments)
    return row | {"seconds": round(time.monotonic() - start_time)}


def main() -> None:
    """Run the checks, and exit with status 1 if one fails."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks.soak")
    parser.add_argument("--full", action="store_true", help="ten times the counts")
    parser.add_argument("--only", choices=KINDS)
    arguments = parser.parse_args()
    scale = 1 if arguments.full else 0.1
    jobs = [job for job in list_jobs(scale) if arguments.only in (None, job[0])]
    with ThreadPoolExecutor(2) as pool:
        rows = list(pool.map(lambda job: run_job(*job), jobs))
    for kind in KINDS:
        if table := [row for row, job in zip(rows, jobs, strict=True) if job[0] == kind]:
            print(tabulate(table, "keys", "github"), end="\n\n")
    sys.exit(not all(row["ok"] for row in rows))


if __name__ == "__main__":
    main()
