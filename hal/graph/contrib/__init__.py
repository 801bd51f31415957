"""ONNX Runtime's contrib operators, each as a shape rule and an expansion into standard ONNX."""
