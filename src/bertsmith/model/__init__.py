"""The encoder, its folders and its ONNX graph."""
