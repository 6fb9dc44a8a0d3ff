"""Writing a network as an ONNX graph, in fp32 or int8, and checking the graph against PyTorch."""
