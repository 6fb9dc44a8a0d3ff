"""Compression: from a trained model to a small, measured model.onnx. See `pipeline`."""
