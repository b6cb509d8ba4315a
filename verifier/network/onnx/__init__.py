"""Reads an ONNX model and lowers it to a Network."""
