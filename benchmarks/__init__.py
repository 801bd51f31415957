"""Benchmarks against peer runtimes. Run one with `python -m benchmarks.NAME`."""

import os

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
