"""The certificate checker. It shares only the ONNX and property readers with the search."""
