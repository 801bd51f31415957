"""Operator semantics in numpy, with no dependency on a graph."""
