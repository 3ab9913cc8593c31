"""ONNX Runtime, for encoders on a CPU."""
