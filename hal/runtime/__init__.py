"""Compiles, caches and runs plans. A warm start imports no onnx from here."""
