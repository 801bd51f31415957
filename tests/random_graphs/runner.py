"""Checks seeds in a worker process, which is restarted after an abort or a timeout."""

import faulthandler
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool

from tests.random_graphs.comparison import find_mismatch

TIMEOUT_SECONDS = 120


def _run_with_timeout(check, seed):
    faulthandler.dump_traceback_later(TIMEOUT_SECONDS, exit=True)
    try:
        return check(seed)
    except Exception as error:
        return f"the check raised {error!r}"
    finally:
        faulthandler.cancel_dump_traceback_later()


def iterate_failures(seeds, check=find_mismatch):
    """Yield (seed, description) for each seed whose `check` returns a description or aborts."""
    seeds = iter(seeds)
    while True:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as worker:
            for seed in seeds:
                try:
                    if description := worker.submit(_run_with_timeout, check, seed).result():
                        yield seed, description
                except BrokenProcessPool:
                    yield seed, f"the process aborted, or exceeded {TIMEOUT_SECONDS} s"
                    break
            else:
                return
