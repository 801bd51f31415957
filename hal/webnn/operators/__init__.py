"""The methods of `MLGraphBuilder`, one family in each module. Each validates and emits ONNX."""
