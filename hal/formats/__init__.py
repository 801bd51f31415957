"""Reads model files. `loading.load` is the entry point."""
