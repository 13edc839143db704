"""Encoders as ONNX graphs, for ONNX Runtime and TensorRT, behind a parity gate."""
