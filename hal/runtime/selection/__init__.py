"""Automatic backend selection: benchmarks each device, and keeps the fastest accurate plan."""
