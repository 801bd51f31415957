"""Graph passes that run before ONNX Runtime loads a model, one per module. See `pipeline`."""
