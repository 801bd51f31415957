"""Compiled artifacts on disk: their manifest, the compile cache and the saved form."""
