"""Runs encoders on a CPU with ONNX Runtime."""
