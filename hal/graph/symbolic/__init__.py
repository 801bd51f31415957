"""Symbolic shape inference: every dimension as an expression over those of the inputs."""
