"""Recognizes decomposed operators, for backends that have kernels for the standard ones."""
