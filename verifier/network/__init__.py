"""Represents a network, reads it from ONNX, and runs the original model."""
