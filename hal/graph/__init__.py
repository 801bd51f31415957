"""The model, and views and passes over its onnx_ir graph.

Only `model` and `interface` are imported on a warm start, so neither may import onnx eagerly.
"""
