"""The entry point of the `hal` command and of `python -m hal`."""

import atexit
import gc

from hal.cli import main
from hal.cli.interrupts import watch_interrupts


def run() -> None:
    """Run the command line with process-wide garbage collector and SIGINT settings."""
    # At the default threshold, collections while onnx_ir is imported take a third of the run time.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)  # Skips the collections at exit.
    with watch_interrupts():
        main(prog_name="hal")


if __name__ == "__main__":
    run()
