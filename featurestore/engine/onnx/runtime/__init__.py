"""Running a graph, in ONNX Runtime or TensorRT."""
