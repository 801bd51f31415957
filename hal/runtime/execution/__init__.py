"""Loads builds and runs them in this process."""
